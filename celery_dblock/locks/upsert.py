"""The take: a conditional upsert of any number of claims in one commit."""

import random
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from time import monotonic
from typing import Any

from ..db import keys
from ..db.records import MICROSECONDS, TIMEOUT, Displaces, Grant, Holders, LockRequest, Row, escape
from ..db.store import Store
from ..errors import DBLockError, RowBlocked, StoreUnavailable
from .releases import ReleaseQueue

Outcome = Grant | Holders | DBLockError

_MOST_PER_STATEMENT = 64
_MOST_REMEMBERED = 4096


@dataclass(slots=True)
class _Bid:
    claim: LockRequest
    key: str
    token: int | None = None  # None: the database's clock
    sent_at: float | None = None
    alone: bool = False
    outcome: Outcome | None = None

    def grant(self, token: int) -> Grant:
        claim = self.claim
        return Grant(
            *(self.key, claim.owner, token, claim.ttl, claim.pid),
            *(self.sent_at or 0, claim.renew, claim.stops_holder, False, claim.min_hold > 0),
        )


class Taker:
    def __init__(self, store: Store, releases: ReleaseQueue) -> None:
        self._store = store
        self._releases = releases
        self._host = escape(socket.gethostname())
        self._statement = lru_cache(maxsize=256)(self._compose)
        # Keys that were refused last time are read first: a read is cheap and waits for no fence.
        self._contended: set[str] = set()

    def take(self, claims: Sequence[LockRequest], riders: list[Grant]) -> list[Outcome]:
        """``riders`` are releases, which share the first commit if there is one."""
        undecided = bids = [_Bid(claim, claim.key) for claim in claims]
        give_up_at = monotonic() + 3 * TIMEOUT
        try:
            while undecided:
                if monotonic() > give_up_at:
                    raise StoreUnavailable("the database is too slow to settle a lock")
                self._look(undecided)
                self._write([bid for bid in undecided if bid.outcome is None], riders)
                riders = []
                undecided = [bid for bid in undecided if bid.outcome is None]
        except BaseException as error:
            for bid in bids:
                if bid.sent_at and (bid.outcome is None or not isinstance(error, DBLockError)):
                    self._releases.add(bid.grant(0))  # the write may have landed
            if not isinstance(error, DBLockError):
                raise
            return [error if bid.outcome is None else bid.outcome for bid in bids]
        return [bid.outcome for bid in bids if bid.outcome is not None]

    def _look(self, bids: list[_Bid]) -> None:
        doubtful = [
            bid
            for bid in bids
            if bid.sent_at or (bid.key in self._contended and bid.claim.displaces == "nobody")
        ]
        if doubtful:
            rows = self._store.rows([bid.key for bid in doubtful])
            for bid in doubtful:
                self._judge(bid, rows.get(bid.key))
        chosen: set[str] = set()
        for bid in bids:
            if bid.claim.limit > 1 and bid.outcome is None:
                self._choose_slot(bid, chosen)

    def _judge(self, bid: _Bid, row: Row | None) -> None:
        if not row or not row.taken:
            self._contended.discard(bid.key)
        elif row.owner == bid.claim.owner:
            if bid.sent_at:
                bid.outcome = bid.grant(row.token)
        elif bid.claim.limit == 1 and (row.running or not _may_pass_cooldown(bid.claim, row)):
            bid.outcome = [row]
            if len(self._contended) > _MOST_REMEMBERED:
                self._contended.clear()
            self._contended.add(bid.key)

    def _choose_slot(self, bid: _Bid, chosen: set[str]) -> None:
        claim = bid.claim
        family = keys.family(claim.key)
        usable = {f"{family}{slot}": slot for slot in range(claim.limit)}
        cooled_task_id = claim.task_id if claim.displaces == "own_cooldown" else None
        while True:
            slots = self._store.slots(claim.key, claim.owner, cooled_task_id)
            free = usable.keys() - slots.taken
            if free:
                break
            holders = [row for row in self._store.holders(claim.key) if row.key in usable]
            if len(holders) == claim.limit:
                bid.outcome = holders
                return
        # At random, so that simultaneous takers seldom want the same slot.
        bid.key = random.choice(list(free.intersection(slots.mine) or free - chosen or free))
        chosen.add(bid.key)
        # Above every earlier token of the tag, and unequal to any other slot's.
        bid.token = (slots.highest_token // claim.limit + 1) * claim.limit + usable[bid.key]

    def _write(self, bids: list[_Bid], riders: list[Grant]) -> None:
        """One statement. It names a key once, and keys in order, so takers cannot deadlock."""
        if not bids:
            return
        first = bids[0]
        displaces = first.claim.displaces
        if len(bids) > 1:
            alike = [b for b in bids if b.claim.displaces == displaces and not b.alone]
            by_key = {bid.key: bid for bid in reversed(alike[:_MOST_PER_STATEMENT])}
            bids = [first] if first.alone else list(by_key.values())
        # A release is its owner taking the row again, for no time at all.
        aboard = {grant.key: grant for grant in riders if displaces == "nobody"}
        rows: list[tuple[Any, ...]] = [
            (key, grant.owner, "", self._host, grant.pid, "", "", 0, 0, 0, None)
            for key, grant in aboard.items()
        ]
        statement = self._statement(len(rows) + len(bids), displaces)
        now = monotonic()
        for bid in bids:
            claim, bid.sent_at = bid.claim, bid.sent_at or now
            ttl = max(round(claim.ttl * MICROSECONDS), 1)
            rows.append(
                (
                    *(bid.key, claim.owner, escape(claim.tag), self._host, claim.pid),
                    *(escape(claim.task_id), escape(claim.task_name), ttl, ttl),
                    *(round(claim.min_hold * MICROSECONDS), bid.token),
                )
            )
        rows.sort()
        try:
            reply = self._store.connections.execute(statement, [*chain.from_iterable(rows)])
        except RowBlocked as error:
            if first.alone:  # it was seen to be free, yet an open transaction has it
                first.outcome = StoreUnavailable(str(error))
            for bid in bids:
                bid.alone = True
            return
        self._releases.landed(*aboard.values())
        if first.claim.renew:  # a lock, not a waiter's note, which wants releases at once
            self._releases.expect_takes()
        offered = {bid.claim.owner: bid.token for bid in bids}
        tokens = self._store.sql.winners(reply.rows, reply.insert_id, offered)
        for bid in bids:
            if bid.claim.owner in tokens:
                bid.outcome = bid.grant(tokens[bid.claim.owner])

    def _compose(self, count: int, displaces: Displaces) -> str:
        self._store.connections.greet()
        return self._store.sql.take(count, displaces)


def _may_pass_cooldown(claim: LockRequest, row: Row) -> bool:
    return claim.displaces == "own_cooldown" and row.task_id == claim.task_id
