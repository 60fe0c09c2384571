"""A lock is kept for as long as its task lives, whatever holds the task up."""

import os
import signal

import psutil
import pytest

from celery_dblock.tasks import duplicates
from tests.support import jobs
from tests.support.journal import Journal
from tests.support.proxy import Proxy
from tests.support.waiting import stays_true, wait_until

TTL = 3
POOLS = ["prefork", "threads", "solo", "gevent"]


def assert_kept(setup):
    tokens = [setup.journal.wait("start").token]
    assert stays_true(lambda: [lock.token for lock in setup.locker.locks()] == tokens, 3 * TTL)


@pytest.mark.parametrize(("pool", "how"), [*((pool, "gil") for pool in POOLS), ("gevent", "spin")])
def test_a_body_that_never_yields_keeps_its_lock(deploy, pool, how):
    setup = deploy({"ttl": TTL}, pool=pool)
    result = setup.job.delay(seconds=3 * TTL + 1, how=how)
    setup.journal.wait("start")
    assert_kept(setup)
    assert result.get(20) == "k"


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_stopped_process_keeps_its_lock(deploy, pool):
    setup = deploy({"ttl": TTL}, pool=pool)
    result = setup.job.delay(gate="gate")
    holder = psutil.Process(setup.journal.wait("start").pid)
    holder.suspend()
    assert_kept(setup)
    setup.journal.open_gate()
    holder.resume()
    assert result.get(20) == "k"


@pytest.mark.parametrize("pool", POOLS)
def test_a_warm_shutdown_keeps_the_lock_to_the_end(deploy, pool):
    setup = deploy({"ttl": TTL}, pool=pool)
    worker = setup.workers[0]
    result = setup.job.delay(gate="gate")
    setup.journal.wait("start")
    worker.keepers()[0].terminate()  # as a service manager does
    worker.signal_main(signal.SIGTERM)
    assert_kept(setup)
    setup.journal.open_gate()
    assert result.get(20) == "k"
    wait_until(lambda: not worker.family())
    assert not setup.held()


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_broker_outage_keeps_the_lock(deploy, request, broker):
    server = request.getfixturevalue(broker)
    with Proxy(server.url) as proxy:
        setup = deploy({"ttl": TTL}, broker=server, conf={"broker_url": proxy.url})
        result = setup.job.delay(gate="gate")
        setup.journal.wait("start")
    setup.worker.assert_log_exists("Connection to broker lost")
    assert_kept(setup)
    setup.journal.open_gate()
    assert result.get(20) == "k"


@pytest.mark.parametrize("on_conflict", ["skip", "raise", "queue", "coalesce"])
def test_a_redelivery_of_a_running_message_leaves_its_result_standing(deploy, on_conflict):
    setup = deploy({"on_conflict": on_conflict}, task={"acks_late": True, "track_started": True})
    result = setup.job.delay(gate="gate", then="fail")
    setup.journal.wait("start")
    with setup.app.connection() as connection:
        channel = connection.default_channel
        (unacknowledged,) = channel.client.hkeys("unacked")
        channel.qos.restore_by_tag(unacknowledged)  # as its visibility timeout would
    setup.worker.assert_log_exists(f"job[{result.id}] ignored")
    assert result.state == "STARTED"
    setup.journal.open_gate()
    setup.worker.assert_log_exists("was delivered twice")
    assert isinstance(result.get(20, propagate=False), KeyError)
    assert len(setup.journal.events("start")) == 1


def test_rabbitmqs_redelivery_after_a_lost_connection_does_not_overlap(deploy, rabbitmq):
    with Proxy(rabbitmq.url) as proxy:
        conf = {"worker_cancel_long_running_tasks_on_connection_loss": False}
        setup = deploy(task={"acks_late": True}, broker=rabbitmq, workers=0, conf=conf)
        setup.start(conf={"broker_url": proxy.url})
        result = setup.job.delay(gate="gate")
        setup.journal.wait("start")
        second = setup.start()
    wait_until(lambda: f"job[{result.id}] ignored" in second.logs())
    setup.journal.open_gate()
    wait_until(lambda: "was delivered twice" in second.logs())
    assert result.get(20) == "k"
    assert len(setup.journal.events("start")) == 1


def stalls_once_after_acquiring(plan):
    journal, has_finished = Journal(plan["folder"]), duplicates.has_finished

    def stall(manager, *arguments):
        if not journal.count("stalled"):
            journal.write("stalled")
            wait_until(lambda: all(grant.lost for grant in manager._wanted.values()))
        return has_finished(manager, *arguments)

    if "PLAN" in os.environ:  # only in the worker
        duplicates.has_finished = stall
    return jobs.build(plan)


@pytest.mark.parametrize("lock", [{}, {"ordered": True}], ids=["from the broker", "a waiter"])
def test_a_task_that_loses_its_lease_before_its_body_runs_later(deploy, lock):
    setup = deploy({"ttl": 24, **lock}, builder=f"{__name__}:stalls_once_after_acquiring")
    result = setup.job.delay()
    setup.journal.wait("stalled")
    assert setup.locker.force_release("job:k")
    assert result.get(30) == "k"
    assert setup.started() == [result.id]
