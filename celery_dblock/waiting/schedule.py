"""Which waiters may start now. A pure function of the lanes' first waiters and the holders.

Waiters are taken in order. One that cannot start holds back the tags that block it, as if it held
them already, so no later waiter takes them first. Its other tags stay open to later waiters,
until one of those blocks it in turn: from then on it holds those back too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..db import keys
from ..db.lanes import Waiter
from ..db.records import FOR_MESSAGE, MICROSECONDS, Holders, Lock, Row

# A holder is not stopped before it has had time to record that it is the newer trigger.
_YOUNGEST_TO_STOP = 0.25


@dataclass
class Schedule:
    start: list[Waiter] = field(default_factory=list)
    stop: Holders = field(default_factory=list)
    stale: list[Waiter] = field(default_factory=list)
    full: set[str] = field(default_factory=set)  # digests of the tags that no later waiter can have
    look_again_in: dict[str, float] = field(default_factory=dict)  # by the tag's digest


def schedule(
    heads: Iterable[Waiter], holders: Holders, is_mine: Callable[[Waiter], bool]
) -> Schedule:
    """``is_mine`` says which waiters this worker can run. Only those are in ``start``."""
    plan, tags = Schedule(), _Tags(holders)
    for waiter in sorted({head.attempt: head for head in heads}.values(), key=lambda w: w.rank):
        locks, is_ordered = waiter.wanted, waiter.policy == "ordered"
        if waiter.stale:
            plan.stale.append(waiter)
        elif waiter.stranded and not is_ordered and not is_mine(waiter):
            continue
        elif waiter.due_at > waiter.now or waiter.claimed or tags.is_running(waiter):
            if waiter.due_at > waiter.now:
                _look_again(plan, locks[0], (waiter.due_at - waiter.now) / MICROSECONDS)
            tags.hold_back(locks if is_ordered else ())
        elif inherited(waiter, holders) or not (blocked := tags.blocked(waiter)):
            tags.hold_back(locks)
            if is_mine(waiter):
                plan.start.append(waiter)
                # The next in its lane is unknown, and may be ahead of the rest.
                tags.close(lock for lock in locks if not lock.shared)
        else:
            rivals = [row for rows in blocked.values() for row in rows]
            kept = (x for x in locks if any(tags.has_passed(row, waiter, x) for row in rivals))
            tags.hold_back(locks if is_ordered else {*blocked, *kept})
            plan.full.update(lock.digest for lock in blocked if lock.is_plain)
            _hurry(plan, waiter, blocked)
    return plan


def inherited(waiter: Waiter, holders: Holders) -> Holders:
    """The rows that its predecessor has reserved for it, in the order of its locks."""
    own = (row for row in holders if FOR_MESSAGE in row.owner and row.task_id == waiter.task_id)
    return in_order(own, waiter.wanted)


def in_order(rows: Iterable[Row], locks: Iterable[Lock]) -> Holders:
    """One running row for each lock, or none at all."""
    by_tag = {keys.subject(row.key): row for row in rows if row.running}
    found = [by_tag.get(lock.digest) for lock in locks]
    return [row for row in found if row] if all(found) else []


def _hurry(plan: Schedule, waiter: Waiter, blocked: dict[Lock, Holders]) -> None:
    for lock, rows in blocked.items():
        for row in rows:
            if not row.running:
                _look_again(plan, lock, row.cooldown_left)
            elif waiter.policy == "replace" and lock.is_plain:
                if row.age < _YOUNGEST_TO_STOP:
                    _look_again(plan, lock, _YOUNGEST_TO_STOP - row.age)
                elif not row.reserved:
                    plan.stop.append(row)


def _look_again(plan: Schedule, lock: Lock, seconds: float) -> None:
    plan.look_again_in[lock.digest] = min(plan.look_again_in.get(lock.digest, seconds), seconds)


class _Tags:
    """Who holds each tag, and which earlier waiters hold it back."""

    def __init__(self, holders: Holders) -> None:
        self._holders: dict[str, Holders] = defaultdict(list)
        self._held_by: dict[str, set[str]] = defaultdict(set)
        self._held_back: dict[str, list[int]] = defaultdict(lambda: [0, 0])  # plain, shared
        self._closed: set[str] = set()
        for row in holders:
            self._holders[keys.subject(row.key)].append(row)
            self._held_by[row.owner].add(keys.subject(row.key))

    def hold_back(self, locks: Iterable[Lock]) -> None:
        for lock in locks:
            self._held_back[lock.digest][lock.shared] += 1

    def close(self, locks: Iterable[Lock]) -> None:
        self._closed.update(lock.digest for lock in locks)

    def is_running(self, waiter: Waiter) -> bool:
        """Whether another copy of it, or its earlier attempt, has one of its tags."""
        return any(
            row.task_id == waiter.task_id and row.running and FOR_MESSAGE not in row.owner
            for lock in waiter.wanted
            for row in self._holders[lock.digest]
        )

    def has_passed(self, row: Row, waiter: Waiter, lock: Lock) -> bool:
        """A holder that has this lock too frees it as it ends, so there is no need to keep it."""
        return row.acquired_at > waiter.since and lock.digest not in self._held_by[row.owner]

    def blocked(self, waiter: Waiter) -> dict[Lock, Holders]:
        """The locks that it cannot have, each with the holders in its way."""
        blocked = {}
        for lock in waiter.wanted:
            rows = [row for row in self._holders[lock.digest] if _counts(row, lock, waiter)]
            plain, shared = self._held_back[lock.digest]
            if lock.shared:
                is_full = bool(rows or plain)
            else:
                has_sharers = shared or any(keys.kind_of(row.key) == keys.SHARE for row in rows)
                is_full = bool(has_sharers) or len(rows) + plain >= lock.limit
            if is_full or lock.digest in self._closed:
                blocked[lock] = rows if is_full else []
        return blocked


def _counts(row: Row, lock: Lock, waiter: Waiter) -> bool:
    _, kind, slot = row.key.split(":")
    if kind == keys.SHARE:
        return not lock.shared
    is_own_cooldown = not row.running and row.task_id == waiter.task_id
    if is_own_cooldown and (waiter.resumes or row.acquired_at > waiter.since):
        return False
    return lock.shared or int(slot) < lock.limit
