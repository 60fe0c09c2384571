"""Releases that nobody waits for: written in batches, and retried until they land or lapse."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from time import monotonic

from ..background import Background
from ..db import keys
from ..db.records import TIMEOUT, Grant, LockRequest
from ..db.store import Store, batches
from ..errors import DBLockError, RowBlocked

logger = logging.getLogger("celery_dblock")

# While takes come this close together, a release waits to share the next one's commit.
_SPACING = 0.008
_LONGEST_PAUSE = 0.25
_MOST_RIDERS = 32


class ReleaseQueue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pending: dict[str, tuple[Grant, float]] = {}
        self._not_before = 0.0
        self._pause = _SPACING
        self._writer = Background("release", self._write_due)

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, grant: Grant) -> None:
        self._pending[grant.owner] = grant, monotonic()
        self._writer.run_by(self._not_before)

    def expect_takes(self) -> None:
        self._not_before = monotonic() + _SPACING

    def board(self, claims: Sequence[LockRequest]) -> list[Grant]:
        """The releases that can ride with these claims. Those in their way are written now."""
        wanted = {keys.family(claim.key) for claim in claims}
        riders = []
        for grant, _ in list(self._pending.values()):
            if keys.family(grant.key) in wanted:
                with suppress(RowBlocked):
                    self._store.release(grant)
                    self.landed(grant)
            elif not grant.release_alone:
                riders.append(grant)
        return riders[:_MOST_RIDERS]

    def landed(self, *grants: Grant) -> None:
        for grant in grants:
            self._pending.pop(grant.owner, None)

    def write(self) -> bool:
        """Returns whether all that was pending has landed."""
        landed = True
        for batch in batches([grant for grant, _ in list(self._pending.values())]):
            blocked = self._store.release_unlocked(batch)
            landed &= not blocked
            for grant in batch:
                if grant.owner not in blocked:
                    self.landed(grant)
        return landed

    def _write_due(self) -> float:
        oldest = min((added_at for _, added_at in list(self._pending.values())), default=inf)
        due = min(self._not_before, oldest + _SPACING)
        if monotonic() < due:
            return due  # even with nothing pending, which spares the next release a wake-up
        if not self._pending:
            return inf
        self._not_before = monotonic() + _SPACING
        try:
            landed = self.write()
        except DBLockError as error:
            landed = False
            if self._pause == _SPACING:
                logger.warning("Cannot release a lock, still trying: %s", error)
        if landed:
            self._pause = _SPACING
            return self._not_before if self._pending else inf
        now = monotonic()
        for grant, added_at in list(self._pending.values()):
            # By now it has lapsed, even if a last renewal was under way.
            if now > added_at + grant.ttl + 2 * TIMEOUT:
                self.landed(grant)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return now + self._pause
