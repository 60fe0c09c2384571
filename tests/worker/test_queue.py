import signal
import time

import pytest
from celery import chord
from celery.exceptions import TaskRevokedError, WorkerLostError
from kombu import Queue

from celery_dblock.tasks.postponing import _waiting_room
from tests.support.waiting import stays_true, wait_until

QUEUE = {"on_conflict": "queue"}


def has_waited(setup, result):
    return any(f"[{result.id}] ignored" in worker.logs() for worker in setup.workers)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_chord_of_a_hundred_completes_one_at_a_time_in_few_messages(deploy, broker):
    setup = deploy(QUEUE, task={"max_retries": 0}, workers=2, broker=broker)
    everything = chord([setup.job.s(seconds=0.05) for _ in range(100)], setup.task("plain").s())
    assert everything.delay().get(120) == ["k"] * 100
    assert setup.journal.most_at_once() == 1
    assert {event.retries for event in setup.journal.events("start")} == {0}
    assert sum(worker.logs().count("] received") for worker in setup.workers) <= 25 * 100


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_waiters_hold_up_no_other_tag_and_keep_their_queue_and_priority(deploy, broker):
    conf = {"task_routes": {"job": {"queue": "elsewhere"}}, "worker_prefetch_multiplier": 1}
    setup = deploy(QUEUE, concurrency=1, arguments=("-Q", "side"), broker=broker, conf=conf)
    lease = setup.locker.try_acquire("job:k")
    waiters = [setup.job.apply_async(queue="side", priority=3) for _ in range(8)]
    assert setup.job.apply_async((None, "other"), queue="side", priority=3).get(20) == "other"
    lease.release()
    assert [waiter.get(60) for waiter in waiters] == ["k"] * 8
    assert {event.priority for event in setup.journal.events("start")} == {3}


def test_a_burst_of_short_tasks_does_not_fill_the_slots_that_another_tag_needs(deploy):
    setup = deploy(QUEUE, concurrency=2)
    for _ in range(200):
        setup.job.delay(seconds=0.05)
    assert setup.job.delay(key="other").get(60) == "other"
    assert setup.journal.count("end") < 100


def test_a_waiter_is_not_lost_when_rabbitmq_refuses_its_waiting_room(deploy):
    setup = deploy(QUEUE, broker="rabbitmq")
    with setup.app.connection() as connection:
        for delay in (0.01 * 1.3**step for step in range(20)):
            name = _waiting_room("", setup.app.conf.task_default_queue, delay).name
            Queue(name).declare(channel=connection.default_channel)  # with other arguments
    lease = setup.locker.try_acquire("job:k")
    waiter = setup.job.delay()
    setup.worker.assert_log_exists("the broker refuses a queue")
    lease.release()
    assert waiter.get(20) == "k"


def test_a_waiter_is_not_starved_by_newcomers(deploy):
    setup = deploy(QUEUE, workers=2)
    setup.job.delay(seconds=2)
    setup.journal.wait("start")
    waiter = setup.job.delay()
    wait_until(lambda: has_waited(setup, waiter))
    for _ in range(600):  # twice as fast as they can run
        setup.job.delay(seconds=0.1)
        if waiter.ready():
            break
        time.sleep(0.05)
    assert waiter.state == "SUCCESS"
    assert waiter.id in [event.id for event in setup.journal.events("start")[:4]]


def test_expires_and_revoke_apply_to_waiters_and_the_line_moves_on(deploy):
    setup = deploy(QUEUE)
    lease = setup.locker.try_acquire("job:k")
    expiring, revoked, last = (setup.job.apply_async(expires=t) for t in (2, None, None))
    wait_until(lambda: has_waited(setup, revoked))
    revoked.revoke()
    for result in (expiring, revoked):
        with pytest.raises(TaskRevokedError):
            result.get(20)
    lease.release()
    assert last.get(20) == "k"
    assert [event.id for event in setup.journal.events("start")] == [last.id]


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
def test_killing_a_worker_loses_no_sleeping_waiter(deploy, broker):
    setup = deploy(
        QUEUE, broker=broker, conf={"broker_transport_options": {"visibility_timeout": 0.1}}
    )
    lease = setup.locker.try_acquire("job:k")
    waiters = [setup.job.delay() for _ in range(30)]
    wait_until(lambda: has_waited(setup, waiters[-1]))
    setup.workers[0].destroy()
    lease.release()
    setup.start()
    if broker == "redis":  # the worker may have been fetching one of them
        setup.journal.wait("end", 29)
        wait_until(lambda: setup.restore_unacknowledged() and setup.journal.count("end") > 29)
    assert [waiter.get(60) for waiter in waiters] == ["k"] * 30
    assert len(setup.journal.events("start")) == 30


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
