"""Acquiring: any number of requests, each all or nothing, in one conditional upsert.

1. Read the rows, if the request was refused last time or has a slot to choose.
2. Upsert them. A row changes hands only if it is free.
3. If the reply does not show that all were won, read them again: the owner tells.
4. If any is another's, release those that were won.

A sharer writes a row of its own, and puts a gate in slot 0. A plain request that meets a gate
frees it if no sharer is left. The other slots have no gate: their holders and sharers each read
the other's rows after writing their own, so at least one of them gives way.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic

from ..db import keys
from ..db.records import GATE, TIMEOUT, Grant, Holders, Lock, LockRequest, Row
from ..db.store import Store, Write
from ..errors import DBLockError, RowBlocked, StoreUnavailable
from ..values import MAX_SECONDS
from .releases import ReleaseQueue

Outcome = Grant | Holders | DBLockError

_MOST_PER_STATEMENT = 64
_MOST_REMEMBERED = 4096


@dataclass(slots=True)
class _Pending:
    request: LockRequest
    rows: dict[Lock, tuple[str, int | None]] = field(default_factory=dict)  # key, token asked for
    won: dict[Lock, int] = field(default_factory=dict)
    sent_at: float = 0
    alone: bool = False
    outcome: Outcome | None = None

    def settle(self) -> None:
        locks = self.request.locks
        if len(self.won) == len(locks):
            tokens = {self.rows[lock][0]: self.won[lock] for lock in locks}
            self.outcome = self.request.grant(tokens, self.sent_at)

    def writes(self) -> list[Write]:
        request, writes = self.request, []
        holder = request.pid, request.task_id, request.task_name
        for lock, (key, token) in self.rows.items():
            if lock not in self.won:
                times = request.ttl, request.min_hold
                writes.append(Write(key, request.owner, lock.tag, *holder, *times, token))
                if lock.shared:
                    writes.append(Write(lock.key, GATE, lock.tag, *holder, MAX_SECONDS))
        return writes


class Upserter:
    def __init__(self, store: Store, releases: ReleaseQueue) -> None:
        self._store = store
        self._releases = releases
        # Keys that were refused last time are read first: a read is cheap and waits for no fence.
        self._contended: set[str] = set()

    def acquire(self, requests: Sequence[LockRequest]) -> list[Outcome]:
        undecided = everyone = [_Pending(request, _fixed_rows(request)) for request in requests]
        give_up_at = monotonic() + 3 * TIMEOUT
        try:
            self._releases.make_way(requests)
            while undecided:
                if monotonic() > give_up_at:
                    raise StoreUnavailable("the database is too slow to settle a lock")
                if doubtful := [pending for pending in undecided if self._needs_read(pending)]:
                    self._read(doubtful)
                self._write([pending for pending in undecided if pending.outcome is None])
                undecided = [pending for pending in undecided if pending.outcome is None]
        except BaseException as error:
            for pending in undecided if isinstance(error, DBLockError) else everyone:
                if pending.outcome is None or not isinstance(error, DBLockError):
                    self._undo(pending)
            if not isinstance(error, DBLockError):
                raise
            return [error if pending.outcome is None else pending.outcome for pending in everyone]
        return [pending.outcome for pending in everyone if pending.outcome is not None]

    def _needs_read(self, pending: _Pending) -> bool:
        locks = pending.request.locks
        if pending.sent_at or len(locks) > 1 or locks[0].limit > 1:
            return True
        return locks[0].key in self._contended and pending.request.displaces == "nobody"

    def _read(self, doubtful: list[_Pending]) -> None:
        row_keys: set[str] = set()
        prefixes: set[str] = set()
        for pending in doubtful:
            for lock in pending.request.locks:
                if lock in pending.rows:
                    row_keys.update((lock.key, pending.rows[lock][0]))
                if lock.shared or lock not in pending.rows:
                    prefixes.add(lock.key[:-1])
        rows = {row.key: row for row in self._store.read(sorted(row_keys), sorted(prefixes))}
        chosen: set[str] = set()
        for pending in doubtful:
            for lock in pending.request.locks:
                if holders := self._judge(pending, lock, rows, chosen):
                    self._refuse(pending, holders)
                    break
            else:
                pending.settle()

    def _judge(
        self, pending: _Pending, lock: Lock, rows: dict[str, Row], chosen: set[str]
    ) -> Holders:
        """Who keeps this lock from the request. If nobody, it is won or has a row to write."""
        request, first = pending.request, rows.get(lock.key)
        gate = first if first and first.owner == GATE else None
        own = rows.get(pending.rows[lock][0]) if lock in pending.rows else None
        is_won = bool(pending.sent_at and own and own.taken and own.owner == request.owner)
        if lock.shared:
            slots = [row for row in _slots(lock, rows) if row is not gate]
            if holders := [row for row in slots if row.taken]:
                return holders
            self._store.evict_lapsed(slots)
            own = gate
        elif gate:
            if sharers := self._store.open_gates([gate]):
                return sharers
            del rows[lock.key]
        if is_won and own:
            pending.won[lock] = own.token
            return []
        pending.won.pop(lock, None)
        if lock.limit == 1:
            is_held = first and not gate and _is_against(first, request)
            return [first] if first and is_held else []
        if lock not in pending.rows:
            return self._choose_slot(pending, lock, _slots(lock, rows), chosen)
        if own and _is_against(own, request):
            del pending.rows[lock]  # another request got that slot, so the next read chooses again
        return []

    def _choose_slot(
        self, pending: _Pending, lock: Lock, slots: list[Row], chosen: set[str]
    ) -> Holders:
        usable = {f"{lock.key[:-1]}{slot}": slot for slot in range(lock.limit)}
        holders = [row for row in slots if row.key in usable and _is_against(row, pending.request)]
        if len(holders) == lock.limit:
            return holders
        free = usable.keys() - {row.key for row in holders}
        own = free.intersection(row.key for row in slots if row.taken)
        # At random, so that simultaneous requests seldom want the same slot.
        key = random.choice(list(own or free - chosen or free))
        chosen.add(key)
        # Above every earlier token of the tag, and unequal to any other slot's.
        highest = max((max(row.token, row.now) for row in slots), default=0) or self._store.now()
        pending.rows[lock] = key, (highest // lock.limit + 1) * lock.limit + usable[key]
        return []

    def _refuse(self, pending: _Pending, holders: Holders) -> None:
        pending.outcome, locks = holders, pending.request.locks
        if len(self._contended) > _MOST_REMEMBERED:
            self._contended.clear()
        self._contended.add(locks[0].key)
        if len(locks) > 1 or not locks[0].is_plain:
            self._undo(pending)

    def _undo(self, pending: _Pending) -> None:
        """Release whatever its writes may have won."""
        if pending.sent_at and pending.rows:
            grant = pending.request.grant({key: 0 for key, _ in pending.rows.values()}, 0)
            grant.unused = grant.awaited = True
            self._releases.add(grant)

    def _write(self, undecided: list[_Pending]) -> None:
        """One statement, which names each key once. Pending releases share its commit."""
        ready = [
            pending for pending in undecided if len(pending.rows) == len(pending.request.locks)
        ]
        if not ready:
            return
        first, now = ready[0], monotonic()
        displaces = first.request.displaces
        writes: dict[str, Write] = {}
        batch = []
        for pending in [first] if first.alone else ready[:_MOST_PER_STATEMENT]:
            own = pending.writes()
            clashes = any(
                w.key in writes and not w.owner == writes[w.key].owner == GATE for w in own
            )
            if pending is first or not (
                clashes or pending.alone or pending.request.displaces != displaces
            ):
                pending.sent_at = pending.sent_at or now
                writes.update({write.key: write for write in own})
                batch.append(pending)
        try:
            with self._releases.batch(displaces == "nobody", writes) as releases:
                tokens = self._store.upsert([*writes.values(), *releases], displaces)
        except RowBlocked as error:
            if first.alone:  # it was seen to be free, yet an open transaction has it
                first.outcome = StoreUnavailable(str(error))
                self._undo(first)
            for pending in batch:
                pending.alone = True
            return
        if first.request.renew:  # a lock, not a reservation, which no other follows closely
            self._releases.expect_upserts()
        for pending in batch:
            for lock, (key, _) in pending.rows.items():
                if key == lock.key and key in tokens:  # any other row needs its second read
                    pending.won[lock] = tokens[key]
                    self._contended.discard(key)
            pending.settle()


def _fixed_rows(request: LockRequest) -> dict[Lock, tuple[str, int | None]]:
    share = f":{keys.SHARE}:{request.owner}"
    return {
        lock: (lock.digest + share if lock.shared else lock.key, None)
        for lock in request.locks
        if lock.limit == 1
    }


def _slots(lock: Lock, rows: dict[str, Row]) -> list[Row]:
    return [row for key, row in rows.items() if key.startswith(lock.key[:-1])]


def _is_against(row: Row, request: LockRequest) -> bool:
    if not row.taken or row.owner == request.owner:
        return False
    passes = request.displaces == "own_cooldown" and row.task_id == request.task_id
    return row.running or not passes
