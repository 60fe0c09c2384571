"""A killed or stopped run's processes end before its lock is free, and no others do."""

import signal
import time
from contextlib import suppress
from functools import partial

import celery
import psutil
import pytest

from tests.support.processes import is_alive
from tests.support.proxy import Proxy
from tests.support.spawners import WAYS
from tests.support.timing import CUT_OFF_TTL, undisturbed
from tests.support.waiting import stays_true, wait_until

EVERY_WAY = list(WAYS)
QUICK_WAYS = [way for way in WAYS if way not in ("spawn", "forkserver", "reset limits")]
SHARED_POOL_WAYS = ["popen", "pipeline", "session", "double fork"]
WAITS_FOR_A_PIPELINE = ("wait", "system", "catch", "deaf")


@pytest.fixture
def deploy(deploy):
    return partial(deploy, builder="tests.support.spawners:build")


@pytest.fixture
def sleepers(tmp_path):
    """Waits for a run's processes. Orphans are no longer the worker's family, so it ends them."""
    found = []

    def sleepers(key, count):
        path = tmp_path / f"{key}.pids"
        wait_until(lambda: path.exists() and path.read_text().count("\n") == count)
        processes = [psutil.Process(int(pid)) for pid in path.read_text().split()]
        found.extend(processes)
        return processes

    yield sleepers
    for process in found:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def start(sleepers):
    def start(setup, key="k", ways=EVERY_WAY, then="wait", task="job", **arguments):
        result = setup.task(task).delay(key=key, ways=ways, then=then, **arguments)
        holder = psutil.Process(setup.journal.wait("start", key=key).pid)
        return result, holder, sleepers(key, len(ways) + (then in WAITS_FOR_A_PIPELINE))

    return start


def assert_ended_before_the_lock_is_free(locker, processes, tag="job:k"):
    wait_until(lambda: tag not in [lock.tag for lock in locker.locks()])
    assert not list(filter(is_alive, processes))


def assert_untouched(processes):
    assert stays_true(lambda: all(p.status() != psutil.STATUS_STOPPED for p in processes), 0.2)
    assert all(map(is_alive, processes))


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_kill_ends_the_runs_processes_and_no_others(deploy, start, pool):
    setup = deploy(pool=pool, concurrency=1)
    kept = start(setup, "returned", then="return")[2]
    kept += start(setup, "raised", QUICK_WAYS, then="raise")[2]
    kept += start(setup, "unlocked", then="return", task="unlocked")[2]
    _, holder, processes = start(setup)
    holder.kill()
    assert_ended_before_the_lock_is_free(setup.locker, processes)
    assert_untouched(kept)


def test_a_soft_limit_ends_the_runs_processes_and_no_others(deploy, start):
    setup = deploy(concurrency=1)
    kept = start(setup, "returned", then="return")[2]
    _, holder, processes = start(setup)
    holder.send_signal(signal.SIGUSR1)  # as the pool does, but once all have started
    assert_ended_before_the_lock_is_free(setup.locker, processes)
    assert_untouched([holder, *kept])


def test_a_soft_limit_that_comes_during_a_pause_reaches_the_body(deploy, start):
    """Whichever thread wakes first may take the signal, but only the body's can be interrupted."""
    setup = deploy(concurrency=1)
    for key in map(str, range(20)):
        _, holder, processes = start(setup, key, ways=[])
        holder.suspend()
        wait_until(lambda: holder.status() == psutil.STATUS_STOPPED)  # noqa: B023
        holder.send_signal(signal.SIGUSR1)
        holder.resume()
        assert_ended_before_the_lock_is_free(setup.locker, processes, f"job:{key}")


@pytest.mark.parametrize(
    ("limit", "then"),
    [
        ("soft_time_limit", "wait"),
        ("soft_time_limit", "catch"),
        ("time_limit", "wait"),
        ("time_limit", "deaf"),
        ("time_limit", "system"),
    ],
)
def test_a_time_limit_ends_them(deploy, start, limit, then):
    setup = deploy(task={limit: 2})
    processes = start(setup, ways=QUICK_WAYS, then=then)[2]
    assert_ended_before_the_lock_is_free(setup.locker, processes)


def test_a_revoke_ends_them_and_spares_a_neighbours(deploy, start):
    setup = deploy()
    kept = start(setup, "neighbour", QUICK_WAYS)[2]
    result, _, processes = start(setup, ways=QUICK_WAYS)
    result.revoke(terminate=True)
    assert_ended_before_the_lock_is_free(setup.locker, processes)
    assert_untouched(kept)


# Older versions let a solo worker's task finish, under its lock.
@pytest.mark.parametrize("pool", ["prefork", "solo"] if celery.VERSION >= (5, 7) else ["prefork"])
def test_a_cold_shutdown_ends_them(deploy, start, pool):
    setup = deploy(pool=pool)
    _, _, processes = start(setup, ways=QUICK_WAYS)
    setup.workers[0].signal_main(signal.SIGQUIT)
    assert_ended_before_the_lock_is_free(setup.locker, processes)


@pytest.mark.parametrize(
    ("pool", "then"),
    [
        *((pool, then) for pool in ("prefork", "solo") for then in ("wait", "system")),
        *((pool, "wait") for pool in ("threads", "gevent", "eventlet")),
    ],
)
def test_a_partition_ends_them_before_the_lock_can_pass(deploy, start, mysql, pool, then):
    url = mysql.new_database()
    with Proxy(url) as proxy:
        setup = deploy({"ttl": CUT_OFF_TTL}, url=url, workers=0)
        setup.start(pool=pool, conf={"dblock_url": proxy.url})
        ways = QUICK_WAYS if pool in ("prefork", "solo") else SHARED_POOL_WAYS
        processes = start(setup, ways=ways, then=then)[2]
        proxy.dropping = True
        assert_ended_before_the_lock_is_free(setup.locker, processes)


@pytest.mark.parametrize("pool", ["threads", "gevent", "eventlet"])
def test_a_shared_pool_tells_its_runs_processes_apart(deploy, start, pool):
    setup = deploy({"ttl": 6}, pool=pool, concurrency=4)
    lost = start(setup, "lost", SHARED_POOL_WAYS)[2]
    _, holder, running = start(setup, ways=SHARED_POOL_WAYS)
    kept = start(setup, "unlocked", SHARED_POOL_WAYS, task="unlocked")[2]
    result, _, left = start(setup, "returned", SHARED_POOL_WAYS, then="return")
    result.get(20)
    setup.locker.force_release("job:lost")
    wait_until(lambda: not any(map(is_alive, lost)))
    assert_untouched(running + kept + left)
    holder.kill()
    assert_ended_before_the_lock_is_free(setup.locker, running)
    assert_untouched(kept + left)


def test_a_body_that_exits_by_itself_keeps_them(deploy, start):
    setup = deploy()
    processes = start(setup, ways=QUICK_WAYS, then="exit")[2]
    wait_until(lambda: not setup.held())
    assert_untouched(processes)


def test_a_body_that_has_returned_keeps_them_if_its_child_dies_before_the_release(deploy, start):
    setup = deploy(task={"lingers": True})
    _, holder, processes = start(setup, ways=QUICK_WAYS, then="return")
    setup.journal.wait("returned")
    holder.kill()
    wait_until(lambda: not setup.held())
    assert_untouched(processes)


def test_what_an_earlier_runs_thread_starts_meanwhile_is_spared(deploy, start, sleepers):
    setup = deploy(concurrency=1)
    setup.task("leaves a thread").delay("thread", SHARED_POOL_WAYS).get(20)
    _, holder, processes = start(setup, ways=QUICK_WAYS)
    setup.journal.open_gate()
    setup.journal.wait("start", key="thread")
    kept = sleepers("thread", len(SHARED_POOL_WAYS))
    holder.kill()
    assert_ended_before_the_lock_is_free(setup.locker, processes)
    assert_untouched(kept)


def test_what_a_called_task_leaves_belongs_to_its_caller(deploy, start, sleepers):
    setup = deploy()
    _, holder, processes = start(
        setup, ways=["system"], inner={"key": "inner", "ways": ["system"], "then": "return"}
    )
    processes += sleepers("inner", 1)
    holder.kill()
    assert_ended_before_the_lock_is_free(setup.locker, processes)


def test_a_called_task_that_is_stopped_spares_its_callers(deploy, sleepers):
    setup = deploy({"ttl": 12})
    setup.job.delay(ways=["system"], then="read", inner={"key": "inner", "ways": ["system"]})
    kept, processes = sleepers("k", 1), sleepers("inner", 2)
    setup.locker.force_release("job:inner")
    setup.journal.wait("start", key="k")
    assert not list(filter(is_alive, processes))
    assert_untouched(kept)


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_new_keeper_ends_them(deploy, start, pool):
    setup = deploy(pool=pool)
    worker = setup.workers[0]
    _, holder, processes = start(setup, ways=QUICK_WAYS)
    (first,) = worker.keepers()
    first.kill()
    if pool == "solo":  # the worker dies once it has started a keeper, before that is ready
        wait_until(
            lambda: [k for k in worker.keepers() if k != first and k.cpu_times().user > 0.05]
        )
    holder.kill()
    assert_ended_before_the_lock_is_free(setup.locker, processes)


def test_a_keeper_that_started_during_a_run_is_not_that_runs_process(deploy, start):
    setup = deploy({"ttl": 12}, pool="solo")
    worker = setup.workers[0]
    _, _, processes = start(setup, ways=[])
    (first,) = worker.keepers()
    first.kill()
    (second,) = wait_until(lambda: set(worker.keepers()) - {first})
    setup.locker.force_release("job:k")
    wait_until(lambda: not any(map(is_alive, processes)))
    assert_untouched([second])


@pytest.mark.alone
def test_a_killed_childs_lock_is_free_within_a_tenth_of_a_second(deploy, start):
    setup = deploy()
    delays = []
    for key in "abcdefghi":
        _, holder, processes = start(setup, key, QUICK_WAYS)
        assert setup.held() == [f"job:{key}"]  # which also connects, ahead of the timing
        with undisturbed():
            killed_at = time.monotonic()
            holder.kill()
            while setup.held():
                pass
            delays.append(time.monotonic() - killed_at)
        assert not list(filter(is_alive, processes))
    assert sorted(delays)[-2] < 0.1


@pytest.mark.parametrize(
    ("pool", "meddle", "then"),
    [
        ("solo", "go", "read"),
        ("solo", "replace all from C", "read"),
        ("solo", "replace one", "read"),
        ("solo", "block one", "read"),
        ("solo", "replace all", "spin"),
        ("solo", "block all", "spin"),
        ("prefork", "go", "read"),
        ("gevent", "go", "spin"),
    ],
)
def test_a_body_that_meddles_with_signals_is_still_stopped(deploy, pool, meddle, then):
    setup = deploy({"ttl": 12}, pool=pool)
    setup.job.delay(meddle=meddle, then=then)
    setup.journal.wait("start")
    setup.locker.force_release("job:k")
    setup.journal.wait("stopped", timeout=10)


def test_an_earlier_tasks_meddling_is_undone(deploy):
    setup = deploy({"ttl": 6}, pool="solo")
    for meddle in ("replace all", "block all"):
        setup.task("unlocked").delay(key=meddle, meddle=meddle, then="return").get(20)
    setup.job.delay(then="read")
    setup.journal.wait("start", key="k")
    setup.locker.force_release("job:k")
    setup.journal.wait("stopped", timeout=10)
