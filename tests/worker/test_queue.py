import time

import pytest
from celery import chord
from celery.exceptions import TaskRevokedError

from tests.support.waiting import wait_until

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


def test_short_tasks_behind_a_long_one_follow_it_closely(deploy):
    setup = deploy(QUEUE)
    setup.job.delay(seconds=11)
    setup.journal.wait("start")
    for _ in range(4):
        setup.job.delay()
    assert setup.journal.wait("end", 5, timeout=60).at - setup.journal.wait("end").at < 6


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
