"""Waiters are neither lost nor doubled, however their worker ends."""

import signal
import time

import pytest
from celery.exceptions import WorkerLostError
from redis import Redis

from tests.support import servers
from tests.support.deployment import BROKER_SETTINGS
from tests.support.proxy import Proxy
from tests.support.waiting import stays_true, wait_until

QUEUE = {"on_conflict": "queue"}


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("victim", ["worker", "child"])
def test_a_kill_loses_no_waiter_even_as_it_looks_at_its_lock(deploy, broker, victim):
    conf = {"broker_transport_options": {"visibility_timeout": 0.1}, "worker_lost_wait": 0.1}
    setup = deploy({**QUEUE, "wait": 600}, broker=broker, conf=conf)
    lease = setup.locker.try_acquire("job:k")
    running = setup.job.delay(key="running", gate="never")
    setup.journal.wait("start")
    waiters = [setup.job.delay() for _ in range(10)]
    inspect = setup.app.control.inspect(limit=1)
    wait_until(lambda: [len(tasks) for tasks in (inspect.active() or {}).values()] == [2])
    if victim == "worker":
        setup.workers[0].destroy()
        setup.locker.force_release("job:running")
        setup.start()
    else:
        for child in setup.workers[0].pool_children():
            child.kill()
    lease.release()
    assert [waiter.get(60) for waiter in waiters] == ["k"] * 10
    assert len(setup.journal.events("start", id=running.id)) == 1  # still at most once


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_killed_workers_waiters_start_as_soon_as_the_lock_is_free(deploy, broker):
    setup = deploy(QUEUE, broker=broker)
    with setup.locker.hold("job:k"):
        waiters = [setup.job.delay() for _ in range(40)]
        order = setup.until_waiting(40)
        setup.workers[0].destroy()
        setup.start()
    freed_at = time.monotonic()
    assert [waiter.get(60) for waiter in waiters] == ["k"] * 40
    assert setup.journal.wait("start").at - freed_at < 2
    assert setup.started() == order


@pytest.mark.parametrize("kind", [servers.Redis, servers.RabbitMQ])
def test_a_broker_that_is_killed_loses_no_waiter(deploy, kind):
    conf = BROKER_SETTINGS["quorum"] if kind is servers.RabbitMQ else {}
    with kind() as broker:
        setup = deploy(QUEUE, broker=broker, conf=conf)
        with setup.locker.hold("job:k"):
            waiters = [setup.job.delay() for _ in range(40)]
            order = setup.until_waiting(40)
            broker.kill()
        broker.start()
        assert [waiter.get(120) for waiter in waiters] == ["k"] * 40
        assert stays_true(lambda: setup.started() == order, 2)


@pytest.mark.parametrize("acks_late", [False, True])
def test_a_waiter_that_is_killed_in_its_body_runs_again_only_with_acks_late(deploy, acks_late):
    setup = deploy({**QUEUE, "ttl": 5}, task={"acks_late": acks_late})
    with setup.locker.hold("job:k"):
        first = setup.job.delay(gate="gate")
        setup.until_waiting(1)
        last = setup.job.delay()
        setup.until_waiting(2)
    setup.journal.wait("start")
    assert setup.until_waiting(1) == [last.id]
    setup.workers[0].kill_all_but_its_keeper()
    setup.journal.open_gate()
    setup.start()
    assert last.get(30) == "k"
    assert setup.started() == [first.id] * (1 + acks_late) + [last.id]


@pytest.mark.parametrize("ending", ["warm", "cold", "killed", "disconnected"])
def test_a_waiter_that_was_fetched_but_never_started_goes_back(deploy, redis, ending):
    with Proxy(redis.url) as proxy:
        conf = {"broker_url": proxy.url}
        setup = deploy(QUEUE, task={"rate_limit": "1/h"}, conf=conf, backend=None)
        (worker,) = setup.workers
        with setup.locker.hold("job:k"):
            setup.job.delay()  # which uses the only token
            setup.until_waiting(1)
        (reserved,) = wait_until(setup.locker.locks)
        if ending == "disconnected":
            proxy.reset_connections()
            wait_until(lambda: reserved not in setup.locker.locks())
        signals = {"cold": signal.SIGQUIT, "killed": signal.SIGKILL}
        worker.signal_main(signals.get(ending, signal.SIGTERM))
        wait_until(lambda: worker.exit_code() is not None)
        setup.start()
        setup.journal.wait("end", timeout=10)
        assert stays_true(lambda: len(setup.started()) == 1, 1)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("is_held", [True, False], ids=["requeued", "started"])
def test_a_shutdown_does_not_double_a_task_that_was_on_its_way_to_a_child(deploy, broker, is_held):
    setup = deploy(QUEUE, broker=broker, backend=None, concurrency=1, loglevel="DEBUG")
    (worker,) = setup.workers
    (child,) = worker.pool_children()
    lease = setup.locker.try_acquire("job:k" if is_held else "another")
    child.suspend()
    setup.job.delay()
    wait_until(lambda: "TaskPool: Apply" in worker.logs())
    assert setup.app.control.ping(timeout=20, limit=1)  # by now the job is in the child's pipe
    worker.signal_main(signal.SIGTERM)
    wait_until(lambda: "Stopping Pool" in worker.logs())
    child.resume()
    wait_until(lambda: ("] ignored" if is_held else "] succeeded") in worker.logs())
    child.kill()  # it would wait 30 s for the pool to count a result that it has forgotten
    wait_until(lambda: worker.exit_code() is not None)
    lease.release()
    setup.start()
    setup.journal.wait("end")
    assert stays_true(lambda: setup.journal.count("start") == 1, 2)


def test_a_waiter_that_kills_each_child_is_put_back_only_once(deploy):
    setup = deploy({**QUEUE, "wait": 600}, concurrency=1, conf={"worker_lost_wait": 0.1})
    (worker,) = setup.workers
    inspect = setup.app.control.inspect(limit=1)
    killed = set()

    def new_host():
        active = (task for tasks in (inspect.active() or {}).values() for task in tasks)
        return {task["worker_pid"] for task in active} - killed

    with setup.locker.hold("job:k"):
        waiter = setup.job.delay()
        for _ in range(2):
            killed |= wait_until(new_host)
            for child in worker.pool_children():
                child.kill()
        with pytest.raises(WorkerLostError):
            waiter.get(30)


@pytest.mark.alone
def test_a_waiter_is_acknowledged_as_soon_as_its_body_starts(deploy):
    setup = deploy(QUEUE)
    setup.job.delay(gate="never")
    started = setup.journal.wait("start")
    wait_until(lambda: not setup.app.backend.client.hlen("unacked"))
    assert time.monotonic() - started.at < 0.5  # an idle event loop sleeps for a second


def waiting_in_its_slot(deploy, **options):
    setup = deploy({**QUEUE, "wait": 600}, backend=None, **options)
    lease = setup.locker.try_acquire("job:k")
    setup.job.delay()
    setup.journal.wait("arrived")
    return setup, lease


@pytest.mark.parametrize("pool", ["prefork", "solo", "threads", "gevent"])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGQUIT], ids=["warm", "cold"])
def test_a_waiter_that_a_shutdown_finds_in_its_slot_runs_once(deploy, redis, pool, stop):
    setup, lease = waiting_in_its_slot(deploy, pool=pool)
    (worker,) = setup.workers
    worker.signal_main(stop)
    wait_until(lambda: "shutdown" in worker.logs() or "Hitting Ctrl+C" in worker.logs())
    assert stays_true(lambda: not setup.journal.count("start"), 2)  # outlasts the consumer's loop
    lease.release()
    wait_until(lambda: worker.exit_code() is not None, 60)
    with Redis.from_url(redis.url) as client:
        queued = client.llen(setup.app.conf.task_default_queue)
    assert setup.journal.count("end") + queued == 1


def test_a_waiter_whose_child_is_told_to_end_is_put_back(deploy):
    setup, lease = waiting_in_its_slot(deploy, conf={"worker_lost_wait": 0.1})
    for child in setup.workers[0].pool_children():
        child.terminate()
    setup.journal.wait("arrived", 2)
    lease.release()
    assert setup.journal.wait("end").key == "k"
