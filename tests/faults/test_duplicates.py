"""A second delivery of an attempt that has finished does not run. Everything else does."""

import signal
import time

import psutil
import pytest

from celery_dblock.tasks.delivery import UNCHECKED_FOR
from tests.support.proxy import Proxy
from tests.support.waiting import stays_true, wait_until

LATE = {"acks_late": True, "reject_on_worker_lost": True}
REDELIVERED = b'"delivery_info": {', b'"delivery_info": {"redelivered": true, '


def redeliver(setup, task_id):
    """As Redis's visibility timeout, or a dropped connection, would."""
    with setup.app.connection() as connection:
        channel = connection.default_channel

        def find():
            records = channel.client.hgetall("unacked").items()
            return [tag for tag, record in records if task_id.encode() in record]

        channel.qos.restore_by_tag(*wait_until(find))


def assert_runs_once(setup, count=1):
    wait_until(lambda: "was delivered twice" in setup.logs())
    assert stays_true(lambda: len(setup.started()) == count, 1)


@pytest.mark.parametrize(("backend", "seconds"), [(True, 0), (False, 5)])
def test_a_copy_that_waits_in_prefetch_does_not_run_after_the_first(deploy, backend, seconds):
    setup = deploy(task=LATE, concurrency=1, **({} if backend else {"backend": None}))
    result = setup.job.delay(gate="gate", seconds=seconds)
    setup.journal.wait("start")
    redeliver(setup, result.id)
    wait_until(lambda: setup.logs().count(f"[{result.id}] received") == 2)
    setup.journal.open_gate()
    assert_runs_once(setup)


def test_the_first_delivery_does_not_run_after_its_copy_has(deploy):
    conf = {"broker_transport_options": {"visibility_timeout": 2}}
    setup = deploy(backend=None, conf=conf)
    result = setup.job.apply_async(countdown=3)
    setup.worker.assert_log_exists("received")
    redeliver(setup, result.id)
    setup.journal.wait("arrived", 2)
    setup.journal.wait("end")
    assert stays_true(lambda: len(setup.started()) == 1, 2)
    assert setup.until_waiting(0) == []


def test_a_copy_of_an_attempt_that_retried_does_not_run_but_the_retry_does(deploy):
    setup = deploy(task=LATE, concurrency=1, backend=None)
    result = setup.job.delay(gate="gate", then="retry")
    setup.journal.wait("start")
    redeliver(setup, result.id)
    setup.journal.open_gate()
    setup.journal.wait("end", 2)
    assert_runs_once(setup, 2)
    assert [event.retries for event in setup.journal.events("start")] == [0, 1]


def test_a_copy_does_not_take_another_slot_of_a_limit_or_hold_up_its_users(deploy):
    setup = deploy({"limit": 3, "on_conflict": "queue"}, task=LATE, concurrency=3)
    result = setup.job.delay(gate="gate")
    setup.journal.wait("start")
    redeliver(setup, result.id)
    setup.until_waiting(1)
    assert setup.job.delay().get(20) == "k"
    setup.journal.open_gate()
    assert_runs_once(setup, 2)


def test_a_waiter_that_is_delivered_again_after_its_run_does_not_run_again(deploy):
    setup = deploy({"on_conflict": "queue"}, backend=None, workers=0)
    setup.job.delay()
    with setup.app.connection() as connection:
        client, queue = connection.default_channel.client, setup.app.conf.task_default_queue
        message = client.lindex(queue, 0).replace(*REDELIVERED)
        with setup.locker.hold("job:k"):
            setup.start()
            setup.until_waiting(1)
            client.lpush(queue, message)
            setup.journal.wait("arrived", 2)
            assert stays_true(lambda: len(setup.locker.waiters()) == 1, 0.5)
        setup.journal.wait("end")
        client.lpush(queue, message)
    assert_runs_once(setup)


def test_a_waiter_whose_worker_is_cut_off_before_it_can_say_so_does_not_run_again(deploy, mysql):
    with Proxy(url := mysql.new_database()) as proxy:
        lock = {"on_conflict": "queue", "ttl": 6}
        setup = deploy(lock, task=LATE, url=url, workers=0)
        setup.start(conf={"dblock_url": proxy.url})
        with setup.locker.hold("job:k"):
            result = setup.job.delay(gate="gate")
            setup.until_waiting(1)
        setup.journal.wait("start")
        proxy.dropping = True
        setup.journal.open_gate()
        assert result.get(20) == "k"
        setup.start()
        assert_runs_once(setup)


def test_a_copy_in_the_pool_does_not_run_after_its_redelivery_has(deploy, rabbitmq):
    with Proxy(rabbitmq.url) as proxy:
        setup = deploy(broker=rabbitmq, backend=None, workers=0)
        setup.start(pool="threads", concurrency=1, conf={"broker_url": proxy.url})
        setup.job.delay(key="first", gate="gate")
        result = setup.job.delay()
        wait_until(lambda: f"[{result.id}] received" in setup.logs())
        setup.start()
    setup.journal.wait("end", key="k")
    setup.journal.open_gate()
    assert_runs_once(setup, 2)


def test_a_copy_in_a_stalled_workers_socket_does_not_run_after_its_redelivery_has(deploy, rabbitmq):
    with Proxy(rabbitmq.url) as proxy:
        setup = deploy(task=LATE, broker=rabbitmq, workers=0)
        conf = {"broker_url": proxy.url, "worker_prefetch_multiplier": 1}
        stalled = setup.start(pool="solo", concurrency=1, conf=conf)
        assert setup.job.delay(key="first").get(20) == "first"
        assert setup.app.control.ping(timeout=20, limit=1)  # by now the first is acknowledged
        stalled.signal_main(signal.SIGSTOP)
        result = setup.job.delay()
        wait_until(lambda: result.id.encode() in b"".join(proxy.last_replies.copy()))
        setup.start()
    assert result.get(20) == "k"
    wait_until(lambda: not setup.held())
    stalled.signal_main(signal.SIGCONT)
    wait_until(lambda: f"[{result.id}] was delivered twice" in stalled.logs(), 15)
    assert len(setup.started(key="k")) == 1


def test_a_redelivery_does_not_overtake_a_first_delivery_that_has_just_arrived(deploy):
    """That one is not checked for being done, so it must get to the lock first."""
    setup = deploy(task=LATE, backend=None, workers=0)
    setup.job.delay()
    with setup.app.connection() as connection:
        client, queue = connection.default_channel.client, setup.app.conf.task_default_queue
        message = client.lpop(queue)
        setup.start()
        sent_at = time.monotonic()
        client.lpush(queue, message.replace(*REDELIVERED))
    assert setup.journal.wait("start").at > sent_at + UNCHECKED_FOR


def test_a_new_send_that_reuses_an_id_runs_and_so_does_its_redelivery_after_a_death(deploy):
    setup = deploy(task=LATE, conf={"worker_lost_wait": 0.1})
    assert setup.job.apply_async(task_id="same").get(20) == "k"
    setup.job.apply_async(kwargs={"gate": "gate"}, task_id="same")
    setup.journal.wait("start", 2)
    redeliver(setup, "same")
    setup.until_waiting(1)
    psutil.Process(setup.journal.wait("start", 2).pid).kill()
    setup.journal.wait("start", 3)


def test_a_short_task_pays_no_extra_row(deploy):
    setup = deploy(task=LATE)
    for _ in range(5):
        setup.job.delay().get(20)
    wait_until(lambda: not setup.held())
    assert not setup.locker._acquirer.manager.store.read((), ["x"])


def sqs_with_visibility(deploy, seconds, lock=None):
    options = {"is_secure": False, "polling_interval": 0.05, "wait_time_seconds": 1}
    conf = {"broker_transport_options": {**options, "visibility_timeout": seconds}}
    return deploy(lock, task=LATE, broker="sqs", backend=None, conf=conf, workers=2)


def test_a_task_that_outlasts_the_visibility_timeout_of_sqs_runs_once(deploy):
    setup = sqs_with_visibility(deploy, 2)
    setup.job.delay(seconds=4)
    setup.journal.wait("end")
    assert setup.journal.count("arrived") > 1
    assert stays_true(lambda: len(setup.started()) == 1, 6)
    assert setup.until_waiting(0) == []


def test_a_killed_tasks_redelivery_on_sqs_passes_its_own_cooldown(deploy):
    setup = sqs_with_visibility(deploy, 2, {"min_hold": 600})
    setup.job.delay(gate="gate")
    psutil.Process(setup.journal.wait("start").pid).kill()
    setup.journal.wait("start", 2)
