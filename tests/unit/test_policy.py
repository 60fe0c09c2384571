"""The conflict policy as a table, and the waiters' schedule against a model."""

import itertools
import random
import time

import pytest

from celery_dblock import Locker, Tag
from celery_dblock.db import waiters
from celery_dblock.db.lanes import FIRST
from celery_dblock.db.records import FOR_WAITER
from celery_dblock.locks.lease import Hold
from celery_dblock.locks.tags import locks_on
from celery_dblock.tasks.options import Options
from celery_dblock.tasks.policy import on_conflict
from celery_dblock.waiting.endings import claim_request
from celery_dblock.waiting.schedule import schedule
from celery_dblock.waiting.storing import Terms, store_all
from celery_dblock.waiting.survey import survey
from tests.support.rows import new_waiter

CALLERS = ("worker", "broadcast", "eager", "errback", "direct")


@pytest.mark.parametrize(
    ("options", "follows_holder", "actions"),
    [
        ({}, False, "skip skip skip skip raise"),
        ({"on_conflict": "raise"}, False, "raise raise raise raise raise"),
        ({"on_conflict": "queue"}, False, "store block block block raise"),
        ({"on_conflict": "coalesce"}, False, "store block block block raise"),
        ({"on_conflict": "replace"}, False, "store block block block raise"),
        ({"ordered": True}, False, "store block block block raise"),
        ({"debounce": 1}, False, "store block block block raise"),
        ({}, True, "store block block block block"),
        ({"on_conflict": "raise"}, True, "store block block block block"),
    ],
)
def test_what_becomes_of_a_call_that_is_refused(options, follows_holder, actions):
    decided = [on_conflict(Options.check(options), caller, follows_holder) for caller in CALLERS]
    assert decided == actions.split()


def planned(call, *tags):
    found = call(survey, [lock.digest for lock in locks_on(list(tags))])
    return found, [w.task_id for w in schedule(found.heads, found.holders, bool).start]


def test_a_tenant_at_its_limit_keeps_no_slot_from_others_though_each_task_has_a_tag_of_its_own():
    locker, exports = Locker("sqlite://"), Tag("exports", limit=4)
    call = locker._acquirer.manager.call
    for name, team in [*((f"doc {n}", "big") for n in range(5)), ("small doc", "small")]:
        call(waiters.add, [new_waiter(name, [exports, team, name])])
    time.sleep(0.002)  # SQLite's clock counts milliseconds
    assert locker.try_acquire([exports, "big", "another doc"])
    assert planned(call, "exports")[1] == ["small doc"]


def test_a_survey_stays_small_and_in_order_when_each_waiter_is_a_lane_of_its_own():
    call = Locker("sqlite://")._acquirer.manager.call
    for number in range(2000):
        call(waiters.add, [new_waiter(str(number), [Tag("index", shared=True), f"doc {number}"])])
    found, started = planned(call, "index")
    assert len(found.heads) < 60
    assert started[:3] == ["0", "1", "2"]


class Model:
    """Random tasks on the real tables and schedule, with what each policy promises."""

    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.acquirer = Locker("sqlite://")._acquirer
        self.call = self.acquirer.manager.call
        self.limit = {"a": 1, "b": 1, "c": 1, "pool": dice.randint(2, 3)}
        self.kinds = [self._new_kind(f"task {number}") for number in range(dice.randint(2, 5))]
        self.numbers = itertools.count(1)
        self.waiting, self.running, self.to_stop = {}, {}, set()

    def _new_kind(self, name):
        dice, policy = (
            self.dice,
            self.dice.choice(["queue", "queue", "ordered", "coalesce", "replace"]),
        )
        first, *others = dice.sample("abc", dice.randint(1, 2))
        tags = [Tag(first, shared=policy == "queue" and dice.random() < 0.4)]
        tags += [Tag(tag, shared=dice.random() < 0.4) for tag in others]
        tags += [Tag("pool", limit=self.limit["pool"])] * (dice.random() < 0.4)
        return name, policy, locks_on(tags)

    def send(self):
        (name, policy, locks), number = self.dice.choice(self.kinds), next(self.numbers)
        priority = FIRST if policy == "replace" else 0
        if policy == "queue":
            priority = self.dice.choice([0, 0, 3])
        new = new_waiter(str(number), task_name=name, policy=policy, kind=policy, priority=priority)
        new = new._replace(locks=locks, sent_at=number)
        self.call(store_all, [(new, Terms(locks, policy))])
        if policy in ("coalesce", "replace"):
            self.waiting = {a: w for a, w in self.waiting.items() if w.task_name != name}
        self.waiting[new.attempt] = new

    def dispatch(self):
        digests = {lock.digest for _, _, locks in self.kinds for lock in locks}
        heads, holders, *_ = self.call(survey, digests)
        plan = schedule(heads, holders, lambda _waiter: True)
        for head in plan.start:
            self._start(self.waiting.pop(head.attempt))  # so none runs twice, or once superseded
        return bool(plan.start)

    def _start(self, new):
        for other in self.waiting.values():
            is_ahead = (other.priority, other.sent_at) < (new.priority, new.sent_at)
            has_own_place = new.policy in ("queue", "ordered")  # a trigger inherits an earlier one
            if is_ahead and has_own_place:
                assert (other.task_name, other.locks) != (new.task_name, new.locks), (
                    "passed in its lane"
                )
                if other.policy == "ordered":
                    assert not self._conflict(other, new), "passed an ordered waiter"
        for other, _ in self.running.values():
            assert not self._conflict(other, new), "overlap"
        in_pool = [w for w, _ in [*self.running.values(), (new, 0)] if w.locks[-1].tag == "pool"]
        assert len(in_pool) <= self.limit["pool"]
        requests = [claim_request(self.acquirer, new.attempt, 60)]
        requests.append(self.acquirer.request(new.locks, 60, FOR_WAITER, task_id=new.task_id))
        holds = self.acquirer.acquire_each(requests)
        assert all(isinstance(hold, Hold) for hold in holds), "scheduled, yet refused"
        self.running[new.attempt] = new, holds

    def _conflict(self, one, other):
        pairs = itertools.product(one.locks, other.locks)
        return any(
            x.key == y.key and x.limit == 1 and not (x.shared and y.shared) for x, y in pairs
        )

    def end(self, dies=False):
        if self.running:
            new, holds = self.running.pop(self.dice.choice(sorted(self.running)))
            if dies and new.policy in ("queue", "ordered"):  # and comes back, as with acks_late
                self.waiting[new.attempt] = new
            else:
                self.call(waiters.remove, [new.attempt])
            for hold in holds:
                hold.release(wait=True)

    def revoke(self):
        if self.waiting:
            self.call(
                waiters.revoke, [self.waiting.pop(self.dice.choice(sorted(self.waiting))).task_id]
            )


@pytest.mark.parametrize("seed", range(25))
def test_random_sends_endings_and_deaths_break_no_promise(seed):
    model = Model(seed)
    steps = [model.send] * 4 + [model.dispatch] * 4 + [model.end] * 2
    for step in model.dice.choices([*steps, model.revoke, lambda: model.end(dies=True)], k=120):
        step()
    while model.waiting:
        assert model.dispatch() or model.running, "all is free, and nothing starts"
        model.end()
    assert not model.dispatch()


@pytest.mark.parametrize("seed", range(25))
def test_no_waiter_starves_though_others_keep_coming(seed):
    model = Model(seed)
    model.kinds = [
        (name, "ordered" if policy == "ordered" else "queue", locks)
        for name, policy, locks in model.kinds
    ]
    for _ in range(8):
        model.send()
        model.dispatch()
    early = {attempt for attempt, new in model.waiting.items() if new.priority == 0}
    for _ in range(150):
        model.send()
        model.end()
        while model.dispatch():
            pass
        if not early & model.waiting.keys():
            return
    pytest.fail("a waiter starved")
