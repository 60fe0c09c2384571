"""A message that waits comes back as itself, and runs neither twice nor never."""

from fractions import Fraction

import pytest
from celery import Task
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_dblock import LockHeld
from tests.support import jobs
from tests.support.proxy import Proxy
from tests.support.waiting import stays_true, wait_until

QUEUE = {"on_conflict": "queue"}


def test_a_requeue_keeps_the_serializer_and_hides_what_the_sender_hid(deploy):
    setup = deploy(QUEUE, conf={"accept_content": ["json", "pickle"]})
    lease = setup.locker.try_acquire("job:k")
    waiter = setup.job.apply_async([Fraction(1, 3)], serializer="pickle", argsrepr="(hidden)")
    setup.worker.assert_log_exists("ignored")
    lease.release()
    assert waiter.get(20) == "k"
    assert setup.journal.wait("start").argsrepr == "(hidden)"


@pytest.mark.skipif(not hasattr(Task, "acks_on_timeout"), reason="this Celery does not redeliver")
def test_a_redelivery_after_a_hard_time_limit_runs(deploy):
    task = {"acks_late": True, "acks_on_failure_or_timeout": False, "time_limit": 1}
    setup = deploy(QUEUE, task=task)
    lease = setup.locker.try_acquire("job:k")
    setup.job.delay(seconds=100, how="deaf")
    setup.worker.assert_log_exists("ignored")
    lease.release()
    setup.journal.wait("start", 3)


def test_a_retry_that_does_not_raise_and_a_reused_id_are_no_duplicates(deploy):
    setup = deploy(tasks={"job": {"linger": 0.3}, "again": {"lock": {"on_conflict": "coalesce"}}})
    setup.job.delay(then="retry and return")
    setup.journal.wait("end", 2, task="job")
    for count in (1, 2):
        setup.task("again").apply_async((None, "again", "gate"), task_id="fixed")
        wait_until(lambda: setup.worker.logs().count("[fixed] received") >= count)  # noqa: B023
        setup.journal.wait("start", task="again")
    setup.journal.open_gate()
    setup.journal.wait("end", 2, task="again")


def test_started_means_that_the_body_has_started(deploy):
    setup = deploy(QUEUE, conf={"task_track_started": True})
    lease = setup.locker.try_acquire("job:k")
    waiter = setup.job.delay(gate="gate")
    setup.worker.assert_log_exists("ignored")
    assert waiter.state == "PENDING"
    lease.release()
    assert setup.journal.wait("start").pid == waiter.info["pid"]
    assert waiter.state == "STARTED"


def test_a_take_that_failed_does_not_cool_its_own_task_down(deploy, mysql):
    with Proxy(mysql.new_database()) as proxy:
        setup = deploy({"min_hold": 600}, url=proxy.url)
        assert setup.job.delay(key="warm").get(20) == "warm"
        port, proxy.target_port = proxy.target_port, 1
        proxy.lose_reply_to(b"INSERT INTO")
        result = setup.job.delay()
        setup.worker.assert_log_exists("waits for the lock database")
        proxy.target_port = port
        assert result.get(30) == "k"
        assert proxy.replies_lost == 1


def test_a_lease_that_outlives_its_task_is_a_rival_and_no_predecessor(deploy):
    setup = deploy()
    setup.task("pauses").delay("job:k").get(20)
    with pytest.raises(LockHeld):
        setup.job.delay().get(20)


def with_shared_exchanges(plan):
    app = jobs.build(plan)
    name = app.conf.task_default_queue
    topic = Exchange(f"{name}.topic", "topic")
    app.conf.task_queues = [Queue(name), Broadcast(f"{name}.all")]
    app.conf.task_queues += [Queue(f"{name}.{side}", topic, "#") for side in "ab"]
    return app


@pytest.mark.parametrize("exchange", ["all", "a"], ids=["fanout", "topic"])
def test_a_waiter_is_not_multiplied_by_an_exchange_that_feeds_several_queues(deploy, exchange):
    builder = f"{__name__}:with_shared_exchanges"
    setup = deploy(QUEUE, broker="rabbitmq", backend=None, workers=0, builder=builder)
    name = setup.app.conf.task_default_queue
    for side in "ab":
        setup.start(arguments=("-X", f"{name}.{side}"))
    lease = setup.locker.try_acquire("job:k")
    setup.job.apply_async(queue=f"{name}.{exchange}")
    wait_until(lambda: any("received" in worker.logs() for worker in setup.workers))
    assert stays_true(lambda: not setup.journal.events("start"), 1)
    lease.release()
    setup.journal.wait("end", 2)
    assert stays_true(lambda: len(setup.journal.events("start")) == 2, 2)
