"""A message that waits comes back as itself, and runs neither twice nor never."""

import subprocess
import sys
from fractions import Fraction

import pytest
from celery import Task
from celery.exceptions import TaskRevokedError
from kombu import Exchange, Queue
from kombu.common import Broadcast
from sqlalchemy import create_engine, text

from celery_dblock import LockHeld
from tests.support import jobs
from tests.support.proxy import Proxy
from tests.support.waiting import stays_true, wait_until

QUEUE = {"on_conflict": "queue"}


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("ordered", [False, True], ids=["stored by a worker", "by its sender"])
def test_a_waiter_keeps_all_that_it_was_sent_with(deploy, broker, ordered):
    conf = {"accept_content": ["json", "pickle"]}
    setup = deploy({**QUEUE, "ordered": ordered}, conf=conf, broker=broker)
    with setup.locker.hold("job:k"):
        job = setup.job.s(Fraction(1, 3))
        job.stamp(customer="ann")
        options = {"serializer": "pickle", "compression": "gzip", "argsrepr": "(hidden)"}
        waiter = job.apply_async(headers={"traceparent": "00-ab-cd-01"}, **options)
        assert setup.until_waiting(1) == [waiter.id]
    assert waiter.get(20) == "k"
    start = setup.journal.wait("start")
    assert (start.argsrepr, start.traceparent) == ("(hidden)", "00-ab-cd-01")
    assert (start.compression, start.stamps) == ("application/x-gzip", {"customer": "ann"})


def test_a_waiter_of_the_first_message_protocol_runs(deploy):
    setup = deploy(QUEUE, conf={"task_protocol": 1})
    with setup.locker.hold("job:k"):
        waiter = setup.job.delay()
        setup.until_waiting(1)
    assert waiter.get(20) == "k"


def test_arguments_are_stored_but_never_shown_and_go_with_the_run(deploy):
    setup = deploy(QUEUE)
    engine = create_engine(setup.plan["conf"]["dblock_url"], isolation_level="AUTOCOMMIT")
    with setup.locker.hold("job:k"), engine.connect() as connection:
        waiter = setup.job.delay("hunter3" * 150_000)
        setup.until_waiting(1)
        assert b"hunter3" in connection.scalar(text("SELECT message FROM celery_dblock_waiters"))
        assert "hunter3" not in repr(setup.locker.waiters())
    assert waiter.get(20) == "k"
    with engine.connect() as connection:
        wait_until(
            lambda: not connection.scalar(text("SELECT COUNT(*) FROM celery_dblock_waiters"))
        )
    assert "hunter3" not in setup.logs()


def test_a_stored_message_is_decoded_only_under_accept_content(deploy):
    setup = deploy(QUEUE, workers=0)
    setup.start(conf={"accept_content": ["json", "pickle"]})
    with setup.locker.hold("job:k"):
        waiter = setup.job.apply_async(["hunter3"], serializer="pickle")
        setup.until_waiting(1)
        setup.workers[0].destroy()
    strict = setup.start()
    with pytest.raises(TaskRevokedError, match="undecodable"):
        waiter.get(20)
    assert not setup.started()
    assert "ContentDisallowed" in strict.logs()
    assert "hunter3" not in strict.logs()


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_message_that_is_too_large_to_store_waits_in_the_broker(deploy, broker):
    setup = deploy(QUEUE, broker=broker)
    with setup.locker.hold("job:k"):
        waiter = setup.job.delay("x" * 5 * 2**20)
        setup.worker.assert_log_exists("a waiter may have 4,194,304 bytes")
        setup.journal.wait("arrived", 2)
    assert waiter.get(60) == "k"
    assert len(setup.started()) == 1


def test_a_requeue_is_not_lost_when_rabbitmq_refuses_its_delay_queue(deploy):
    setup = deploy(QUEUE, broker="rabbitmq")
    with setup.app.connection() as connection:
        for milliseconds in (250, 500):  # with other arguments
            name = f"{setup.app.conf.task_default_queue}.dblock-delay.{milliseconds}ms"
            Queue(name).declare(channel=connection.default_channel)
    with setup.locker.hold("job:k"):
        waiter = setup.job.delay("x" * 5 * 2**20)
        setup.worker.assert_log_exists("the broker refuses a queue")
    assert waiter.get(30) == "k"


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_waiters_that_share_an_id_each_run(deploy, broker):
    setup = deploy(QUEUE, broker=broker, backend=None)
    stranger = (
        "import sys, celery; app = celery.Celery(broker=sys.argv[1]); "
        "app.send_task('job', queue=sys.argv[2], task_id='same')"
    )
    command = [
        sys.executable,
        "-c",
        stranger,
        setup.app.conf.broker_url,
        setup.app.conf.task_default_queue,
    ]
    with setup.locker.hold("job:k"):
        for _ in range(2):
            setup.job.apply_async(task_id="same")
            subprocess.run(command, check=True)  # without this package, so without its header
        setup.until_waiting(4)
    setup.journal.wait("end", 4)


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


def with_dead_letters(plan):
    app = jobs.build(plan)
    name = app.conf.task_default_queue
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": f"{name}.dead"}
    media = Exchange(f"{name}.media", "topic")
    app.conf.task_queues = [Queue(name, media, "video.#", queue_arguments=arguments)]
    app.conf.task_routes = {"job": {"exchange": media.name, "routing_key": "video.cut"}}
    return app


@pytest.mark.parametrize("lock", [QUEUE, {"ordered": True}])
def test_a_waiter_that_an_exchange_routed_runs_and_is_dead_lettered_if_rejected(deploy, lock):
    builder = f"{__name__}:with_dead_letters"
    setup = deploy(lock, task={"acks_late": True}, broker="rabbitmq", builder=builder)
    with setup.app.connection() as connection:
        dead = Queue(f"{setup.app.conf.task_default_queue}.dead")(connection.default_channel)
        dead.declare()
        with setup.locker.hold("job:k"):
            waiter = setup.job.delay(then="reject")
            setup.until_waiting(1)
        assert wait_until(dead.get).headers["id"] == waiter.id
    assert setup.started() == [waiter.id]


def test_a_waiter_that_is_rejected_before_its_start_is_known_is_dead_lettered(deploy):
    task = {"acks_late": True, "broken_hook": "rejects a waiter"}
    setup = deploy(QUEUE, task=task, broker="rabbitmq", builder=f"{__name__}:with_dead_letters")
    with setup.app.connection() as connection:
        dead = Queue(f"{setup.app.conf.task_default_queue}.dead")(connection.default_channel)
        dead.declare()
        with setup.locker.hold("job:k"):
            waiter = setup.job.delay()
            setup.until_waiting(1)
        assert wait_until(dead.get, 15).headers["id"] == waiter.id


def test_a_senders_other_name_for_the_broker_outlives_the_worker_that_learnt_it(deploy):
    setup = deploy({"ordered": True}, workers=0)
    renamed = {"conf": {"dblock_broker_name": "another spelling"}}
    first = setup.start(**renamed)
    assert setup.job.delay().get(20) == "k"
    with setup.locker.hold("job:k", wait=20):  # a result is stored before the release
        waiter = setup.job.delay()
        first.destroy()
        setup.app.control.purge()
    setup.start(**renamed)
    assert waiter.get(20) == "k"


def test_a_debounced_message_that_is_too_large_to_store_still_runs(deploy):
    assert deploy({"debounce": 0.1}).job.delay("x" * 5 * 2**20).get(30) == "k"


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
