"""Triggers end on the newest arguments, and errbacks take their turn."""

from functools import partial

import pytest
import time_machine
from celery.exceptions import TaskRevokedError

from celery_dblock import LockHeld
from tests.support.waiting import stays_true, wait_until


@pytest.fixture
def flows(deploy):
    return partial(deploy, builder="tests.support.flows:build")


def ran(setup):
    return [event.n for event in setup.journal.events("start")]


def test_a_trigger_that_a_busy_worker_delayed_does_not_run_after_a_later_one(flows):
    setup = flows(concurrency=1)
    setup.task("blocks").delay("gate")
    setup.journal.wait("blocked")
    with time_machine.travel(2_000_000_000):  # and then the sender's clock is set back
        delayed = setup.task("refresh").delay(1)
    setup.worker.assert_log_exists(f"[{delayed.id}] received")
    setup.start(arguments=("-Q", "side"))
    setup.task("refresh").apply_async([2], queue="side").get(20)
    setup.journal.open_gate()
    with pytest.raises(LockHeld, match="newer copy"):
        delayed.get(20)
    assert ran(setup) == [2]


def test_an_older_trigger_that_arrives_last_does_not_displace_the_waiting_one(flows):
    setup = flows()
    with setup.locker.hold("shop"):
        older = setup.task("refresh").apply_async([1], queue="side")
        newer = setup.task("refresh").delay(2)
        setup.until_waiting(1)
        setup.start(arguments=("-Q", "side"))
        wait_until(lambda: older.state == "REVOKED")
    newer.get(20)
    assert ran(setup) == [2]


@pytest.mark.parametrize("name", ["refresh", "refresh_once"])
@pytest.mark.parametrize("expires", [5, 600])
def test_a_newer_trigger_that_may_expire_does_not_cancel_an_older_one(flows, name, expires):
    setup = flows()
    with setup.locker.hold("shop"):
        setup.task(name).delay(1)
        setup.until_waiting(1)
        newer = setup.task(name).apply_async([2], expires=expires)
        setup.until_waiting(2)
        if expires == 5:
            with pytest.raises(TaskRevokedError):
                newer.get(20)
    setup.until_waiting(0)
    setup.journal.wait("end")
    assert stays_true(lambda: ran(setup) == [1 if expires == 5 else 2], 1)


def test_with_unique_triggers_fold_as_they_are_sent_even_for_one_slot(flows):
    setup = flows(concurrency=1)
    refresh = setup.task("refresh_once")
    refresh.delay(0, gate="gate")
    setup.journal.wait("start")
    results = [refresh.delay(n) for n in range(1, 30)]
    assert [result.deduplicated for result in results] == [False] + [True] * 28
    assert setup.until_waiting(1) == list({result.id for result in results})
    setup.journal.open_gate()
    results[0].get(20)
    assert stays_true(lambda: ran(setup) == [0, 29], 1)


@pytest.mark.parametrize("name", ["alert", "alert_by_args"])
def test_locked_errbacks_all_run(flows, name):
    setup = flows(concurrency=3)
    failing = setup.task("fails").s().on_error(setup.task(name).s())
    ids = {failing.clone().delay().id for _ in range(3)}
    setup.journal.wait("end", 3)
    assert set(setup.started()) == ids
    assert name != "alert" or setup.journal.most_at_once() == 1
