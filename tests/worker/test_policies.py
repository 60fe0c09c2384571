"""coalesce, limit, min_hold and a short queue, on every database and in both spellings."""

import time
from itertools import pairwise

import pytest
from celery import chord

from celery_dblock import LockHeld
from tests.support.waiting import wait_until

POLICIES = {
    "queue": {"on_conflict": "queue"},
    "coalesce": {"on_conflict": "coalesce"},
    "limit": {"limit": 2},
    "min_hold": {"min_hold": 600},
    "unique": {"unique": True},
}


def test_every_policy_on_every_database(deploy, url):
    tasks = {
        f"{policy} {base_class}": {"lock": lock, "base_class": base_class}
        for policy, lock in POLICIES.items()
        for base_class in (False, True)
    }
    setup = deploy(tasks=tasks, url=url, concurrency=4)
    expected = {  # runs, skips, at once
        "queue": (6, 0, 1),
        "coalesce": (2, 4, 1),
        "limit": (2, 4, 2),
        "min_hold": (1, 5, 1),
        "unique": (1, 0, 1),
    }
    for name in tasks:
        runs, skips, at_once = expected[name.split()[0]]
        gate = None if "min_hold" in name else name
        results = [setup.task(name).delay(key=name, gate=gate)]
        setup.journal.wait("start", key=name)
        results += [setup.task(name).delay(key=name, gate=gate) for _ in range(5)]
        wait_until(lambda: sum(r.state == "REVOKED" for r in results) == skips, what=name)  # noqa: B023
        setup.journal.wait("start", at_once, key=name)
        setup.journal.open_gate(name)
        for result in results:
            result.get(20, propagate=False)
        assert len(setup.journal.events("start", key=name)) == runs, name
        assert setup.journal.most_at_once(key=name) == at_once, name


def test_a_thousand_triggers_during_a_run_cause_one_more_run(deploy):
    setup = deploy({"on_conflict": "coalesce"}, workers=2, loglevel="INFO")
    setup.job.delay(gate="gate")
    setup.journal.wait("start")
    results = [setup.job.delay() for _ in range(1000)]
    wait_until(lambda: sum(w.logs().count(" skipped: ") for w in setup.workers) == 999, 120)
    setup.journal.open_gate()
    outcomes = [result.get(30, propagate=False) for result in results]
    assert outcomes.count("k") == 1
    assert sum(isinstance(outcome, LockHeld) for outcome in outcomes) == 999
    assert len(setup.journal.events("start")) == 2


@pytest.mark.parametrize("fate", ["revoked", "lost"])
def test_a_trigger_runs_though_the_waiting_copy_is_gone(deploy, fate):
    setup = deploy({"on_conflict": "coalesce"})
    lease = setup.locker.try_acquire("job:k")
    waiter = setup.job.delay()
    setup.worker.assert_log_exists(f"job[{waiter.id}] ignored")
    if fate == "revoked":
        waiter.revoke()
    else:
        setup.workers[0].destroy()
        setup.app.control.purge()
        setup.start()
    later = setup.job.delay()
    wait_until(lambda: f"job[{later.id}] ignored" in setup.workers[-1].logs())
    lease.release()
    assert later.get(20) == "k"


def test_limit_with_queue_keeps_every_slot_busy_and_no_more(deploy):
    setup = deploy({"limit": 3, "on_conflict": "queue"}, workers=2, concurrency=3)
    everything = chord([setup.job.s(seconds=0.2) for _ in range(30)], setup.task("plain").s())
    assert everything.delay().get(60) == ["k"] * 30
    assert setup.journal.most_at_once() == 3


def test_two_beats_run_a_quick_job_once_a_tick(deploy, tmp_path):
    schedule = {"tick": {"task": "job", "schedule": 1}}
    setup = deploy({"min_hold": 0.8}, conf={"beat_schedule": schedule}, concurrency=1)
    for number in range(2):
        setup.celery("beat", "-s", tmp_path / f"beat{number}")
    wait_until(lambda: setup.worker.logs().count("is cooling down") >= 3)
    setup.journal.wait("start", 2)
    tokens = [event.token / 1e6 for event in setup.journal.events("start")]
    assert all(later - earlier >= 0.8 for earlier, later in pairwise(tokens))


def test_a_cooldown_lets_a_retry_through_but_no_other_successor(deploy):
    setup = deploy({"min_hold": 600}, task={"linger": 0.05})
    assert setup.job.delay(then="retry").get(20) == "k"
    for result in (setup.job.delay(), setup.job.delay(key="other", then="replace")):
        with pytest.raises(LockHeld, match="cooling down"):
            result.get(20)
    assert setup.held() == ["job:k", "job:other"]
    assert setup.locker.force_release("job:k")
    assert setup.job.delay().get(20) == "k"


def test_min_hold_with_queue_spaces_the_runs(deploy):
    setup = deploy({"min_hold": 0.4, "on_conflict": "queue"})
    began = time.monotonic()
    assert [result.get(30) for result in [setup.job.delay() for _ in range(4)]] == ["k"] * 4
    assert time.monotonic() - began >= 1.2
