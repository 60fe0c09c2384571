from types import SimpleNamespace

import pytest

from tests.chaos import checker, faults
from tests.chaos.deployment import deployed
from tests.chaos.history import Configuration, History
from tests.chaos.run import run
from tests.support.waiting import wait_until

LATE, EARLY = Configuration("rabbitmq", True, True), Configuration("rabbitmq", False, True)
NO_BACKEND, REDIS = Configuration("rabbitmq", True, False), Configuration("redis", True, True)


def kinds(violations):
    return sorted({violation.partition(":")[0] for violation in violations})


@pytest.mark.alone
@pytest.mark.parametrize("configuration", [LATE, Configuration("redis", False, False)], ids=str)
def test_a_short_seeded_run_violates_nothing(tmp_path, configuration):
    struck = [faults.kill_child, faults.cut_broker, faults.kill_keeper, faults.refuse_logins]
    struck += [faults.exceed_time_limit, faults.restart_broker]
    outcome = run(tmp_path, configuration, 7, 400, struck, pools=("prefork", "threads"))
    assert outcome.violations == []
    assert set(outcome.faults) >= {fault.__name__ for fault in struck}


def test_the_checker_catches_faults_planted_in_a_real_deployment(tmp_path):
    with deployed(tmp_path, REDIS, ["threads"], concurrency=16, broken=True) as chaos:
        journal = chaos.journal

        def start(name, **how):
            journal.wait("start", id=(task_id := chaos.send(name, **how)))
            return task_id

        def store(name):
            task_id = chaos.send(name)
            wait_until(lambda: task_id in [waiter.task_id for waiter in chaos.locker.waiters()])
            return task_id

        # These are declared with weaker options than the checker is told.
        names = ("queue", "queue", "limit", "limit", "limit", "shared", "rebuild", "coalesce")
        holders = [start(name, gate="gate") for name in (*names, "chain", "several")]
        journal.wait("ended", id=chaos.send("coalesce"))
        store("chain")
        # A waiter's row vanishes.
        chaos.sql(f"DELETE FROM celery_dblock_waiters WHERE task_id = '{store('several')}'")
        # A send is held back in the broker, behind a later one.
        with chaos.app.connection_for_write() as connection:
            late = chaos.send("ordered", options={"countdown": 0.01, "queue": "aside"})
            journal.wait("ended", id=chaos.send("ordered"))
            client = connection.default_channel.client
            client.rpoplpush("aside", chaos.app.conf.task_default_queue)
        # A finished attempt is sent anew.
        done = journal.wait("ended", id=chaos.send("skip"))
        chaos.app.tasks["skip"].apply_async((done.n, 0, 1), task_id=done.id)
        journal.open_gate()
        for task_id in (*holders, late):
            journal.wait("ended", id=task_id)
        journal.wait("ended", 2, id=done.id)
        journal.wait("succeeded", 4, task="chain")
        journal.wait("ended", 4, task="chain", state="SUCCESS")

        assert kinds(checker.check(chaos.history(), chaos.counters())) == [
            "broken chain",
            "broken order",
            "lost update",
            "lost waiter",
            "overlap",
            "passed limit",
            "ran again",
            "sharer beside a plain holder",
            "trigger with no run after it",
        ]


def event(kind, at, n=1, task="queue", **details):
    about = {"task": task, "id": str(n), "n": n, "number": 0, "retries": 0, "worker": "a"}
    return [SimpleNamespace(**{"kind": kind, "at": at, **about, **details})]


def sent(at, **about):
    return event("sent", at, before=at, **about)


def killed(at, was_waiter=False, **about):
    return event("begun", at, run=at, was_waiter=was_waiter, **about)


def ran(start, end, token=None, was_waiter=False, **about):
    locks = [("tag", (token or start) * 10**6, 1, False)]
    return [
        *killed(start, was_waiter, **about),
        *event("start", start, run=start, locks=locks, entered=start, **about),
        *event("work", end, run=start, **about),
        *event("succeeded", end, run=start, **about),
        *event("ended", end, run=start, state="SUCCESS", outcome="NoneType", **about),
    ]


def fault(name, since, until, worker="a"):
    return event("fault", until, name=name, since=since, reaches=[worker])


OVERLAP = ran(1, 9) + ran(3, 4, n=2, worker="b")
TWICE, WAITER_TWICE = ran(1, 2) + ran(5, 6), ran(1, 2, was_waiter=True) + ran(5, 6)
POOLED = sent(1, task="skip") + event("received", 2)
TRIGGER = ran(1, 3, task="debounce") + sent(2, n=2, task="debounce")


@pytest.mark.parametrize(
    ("configuration", "events", "expected"),
    [
        (LATE, sent(0) + ran(1, 2) + ran(3, 4, n=2), None),
        (LATE, OVERLAP, "overlap"),
        (LATE, OVERLAP + fault("freeze", 2, 8), None),
        (LATE, OVERLAP + fault("partition", 2, 8), "overlap"),
        (LATE, ran(2, 3) + ran(4, 5, token=1, n=2), "falling token"),
        (LATE, ran(1, 1, task="min_hold") + ran(1.1, 2, n=2, task="min_hold"), "short cooldown"),
        (LATE, ran(1, 2) + event("locks", 99, held=[("tag", 10**6)], final=False), "leaked lock"),
        (LATE, event("crash", 1, log="", report='OSError()\n"/kombu/common.py"'), None),
        (
            LATE,
            event("crash", 1, log="", report='OSError()\n"/celery_dblock/a.py"'),
            "crashed worker",
        ),
        (LATE, event("crash", 1, log="", report=""), "crashed worker"),
        (LATE, TWICE, "ran again"),
        (LATE, TWICE + fault("vanish", 2, 3), "ran again"),
        (NO_BACKEND, TWICE, None),
        (NO_BACKEND, ran(1, 12) + ran(15, 16), "ran again"),
        (NO_BACKEND, WAITER_TWICE, "ran again"),
        (NO_BACKEND, WAITER_TWICE + fault("vanish", 2, 3), None),
        (NO_BACKEND, WAITER_TWICE + fault("vanish", 2, 3, worker="b"), "ran again"),
        (LATE, sent(1) + killed(2), "lost task"),
        (EARLY, sent(1) + killed(2), None),
        (EARLY, sent(1) + event("received", 2) + fault("kill_child", 2, 3), "lost task"),
        (EARLY, POOLED, "lost task"),
        (EARLY, POOLED + fault("kill_child", 2, 3), None),
        (LATE, sent(1) + fault("kill_broker", 2, 3), "lost task"),
        (REDIS, sent(1) + fault("kill_broker", 2, 3), None),
        (REDIS, sent(4) + fault("kill_broker", 2, 3), "lost task"),
        (REDIS, sent(1) + event("stored", 1.5) + fault("kill_broker", 2, 3), "lost waiter"),
        (REDIS, sent(1) + fault("cut_broker", 2, 3), None),
        (REDIS, sent(1) + sent(1, n=2) + fault("cut_broker", 2, 3), "lost task"),
        (LATE, TRIGGER, "trigger with no run after it"),
        (LATE, TRIGGER + ran(4, 5, n=3, task="debounce"), None),
    ],
)
def test_the_checker_excuses_only_what_is_not_promised(configuration, events, expected):
    assert kinds(checker.check(History(events, configuration))) == ([expected] if expected else [])
