"""A lock is free soon after its holder dies, and never before."""

import signal
import time

import psutil
import pytest

from tests.support.processes import is_alive
from tests.support.waiting import stays_true, wait_until

POOLS = ["prefork", "threads", "solo", "gevent"]


def start_job(setup, task="job", **arguments):
    result = setup.task(task).delay(**arguments)
    return result, psutil.Process(setup.journal.wait("start", id=result.id).pid)


def assert_freed_on_death(setup, holder):
    while is_alive(holder):
        assert setup.held() or not is_alive(holder)
    died_at = time.monotonic()
    while True:
        asked_at = time.monotonic()
        if not setup.held():
            return
        assert asked_at - died_at < 1


def test_a_pool_childs_death_frees_its_lock(deploy):
    setup = deploy(tasks={"job": {}, "limited": {"time_limit": 1}})
    _, child = start_job(setup, seconds=100)
    child.kill()
    assert_freed_on_death(setup, child)

    _, child = start_job(setup, "limited", seconds=100, how="deaf")
    assert_freed_on_death(setup, child)

    result, child = start_job(setup, seconds=100)
    result.revoke(terminate=True, signal="SIGKILL")
    assert_freed_on_death(setup, child)

    result, child = start_job(setup, seconds=100)
    result.revoke(terminate=True)
    setup.journal.wait("end", id=result.id)
    wait_until(lambda: not setup.held(), 5)


def test_a_terminated_child_that_lives_on_keeps_its_lock(deploy):
    setup = deploy()
    result, child = start_job(setup, seconds=100)
    child.suspend()
    result.revoke(terminate=True)
    setup.worker.assert_log_exists("Terminating")
    assert stays_true(setup.held, 1)


@pytest.mark.parametrize("pool", POOLS)
def test_the_main_processs_death_frees_the_lock_and_leaves_no_keeper(deploy, pool):
    setup = deploy(pool=pool)
    _, holder = start_job(setup, seconds=100 if pool != "prefork" else 4)
    worker = setup.workers[0]
    (keeper,) = worker.keepers()
    worker.signal_main(signal.SIGKILL)
    if pool == "prefork":  # it may outlive its parent, and then finishes under its lock
        wait_until(lambda: not is_alive(holder) or setup.journal.events("end") or not setup.held())
        assert not is_alive(holder) or setup.journal.events("end")
        wait_until(lambda: not setup.held(), 5)
    else:
        assert_freed_on_death(setup, holder)
    wait_until(lambda: not is_alive(keeper), 10)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_killed_childs_redelivery_runs_even_during_a_cooldown(deploy, broker):
    late = {"acks_late": True, "reject_on_worker_lost": True}
    setup = deploy({"min_hold": 600}, task=late, broker=broker, workers=2)
    result, child = start_job(setup, gate="gate")
    child.kill()
    setup.journal.wait("start", 2)
    setup.journal.open_gate()
    assert result.get(20) == "k"


def test_a_vanished_hosts_lock_is_free_within_its_ttl(deploy):
    setup = deploy({"ttl": 3})
    start_job(setup, seconds=100)
    setup.workers[0].destroy()
    (row,) = setup.locker._acquirer.taken_rows("lock")
    assert row.expires_at - row.now <= 3_000_000
    assert setup.locker.try_acquire("job:k", wait=10)


def test_a_lock_that_a_task_holds_by_hand_dies_with_it_too(deploy):
    setup = deploy()
    setup.task("holds").delay("by hand", "never")
    holder = psutil.Process(setup.journal.wait("start").pid)
    assert [lock.task_name for lock in setup.locker.locks()] == ["holds"]
    holder.kill()
    assert_freed_on_death(setup, holder)


@pytest.mark.parametrize("pool", POOLS)
def test_a_dead_keeper_is_replaced_with_no_lease_lost(deploy, pool):
    setup = deploy({"ttl": 8}, pool=pool)
    worker = setup.workers[0]
    result, _ = start_job(setup, gate="gate")
    (first,) = worker.keepers()
    first.kill()
    assert stays_true(setup.held, 9)
    setup.journal.open_gate()
    assert result.get(20) == setup.job.delay().get(20) == "k"

    (second,) = worker.keepers()
    assert second.memory_info().rss < 80 * 2**20
    worker.signal_main(signal.SIGTERM)
    wait_until(lambda: worker.exit_code() is not None)
    assert not setup.held()
    wait_until(lambda: not is_alive(second), 5)


def test_a_new_keeper_finds_the_leases_of_children_that_cannot_speak(deploy):
    setup = deploy({"ttl": 8})
    result, stopped = start_job(setup, key="stopped", gate="gate")
    _, killed = start_job(setup, key="killed", gate="gate")
    stopped.suspend()
    setup.workers[0].keepers()[0].kill()
    killed.kill()
    assert stays_true(lambda: "job:stopped" in setup.held(), 9)
    assert setup.held() == ["job:stopped"]
    stopped.resume()
    setup.journal.open_gate()
    assert result.get(20) == "stopped"


def test_a_task_is_stopped_if_its_keeper_hangs(deploy):
    setup = deploy({"ttl": 3})
    start_job(setup, seconds=100)
    setup.workers[0].keepers()[0].suspend()
    setup.journal.wait("stopped", timeout=10)


def test_a_worker_that_restarts_itself_leaves_one_keeper(deploy):
    setup = deploy()
    worker = setup.workers[0]
    (old,) = worker.keepers()
    worker.signal_main(signal.SIGHUP)
    wait_until(lambda: worker.logs().count(" ready.") == 2)
    wait_until(lambda: not is_alive(old), 10)
    assert setup.job.delay().get(20) == "k"
