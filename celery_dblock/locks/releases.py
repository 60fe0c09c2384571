"""Releases that nobody waits for: written in batches, and retried until they land or lapse."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from time import monotonic

from . import keys
from .background import Background
from .errors import DBLockError, RowBlocked
from .records import TIMEOUT, Claim, Grant
from .store import Store, batches

logger = logging.getLogger("celery_dblock")

# A lone release goes at once. Under load, those that follow within this time share a commit.
_SPACING = 0.005
_LONGEST_PAUSE = 0.25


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
        lapses_at = monotonic() + grant.ttl + 2 * TIMEOUT  # a last renewal may be under way
        self._pending[grant.owner] = grant, lapses_at
        self._writer.run_by(self._not_before)

    def clear_way_for(self, claims: Sequence[Claim]) -> None:
        """Write now the releases that these claims would otherwise lose to."""
        wanted = {keys.family(claim.key) for claim in claims}
        for grant, _ in list(self._pending.values()):
            if keys.family(grant.key) in wanted:
                with suppress(RowBlocked):
                    self._store.release(grant)
                    self._pending.pop(grant.owner, None)

    def write(self) -> bool:
        """Returns whether all that was pending has landed."""
        landed = True
        for batch in batches([grant for grant, _ in list(self._pending.values())]):
            blocked = self._store.release_unlocked(batch)
            landed &= not blocked
            for grant in batch:
                if grant.owner not in blocked:
                    self._pending.pop(grant.owner, None)
        return landed

    def _write_due(self) -> float:
        if monotonic() < self._not_before:
            return self._not_before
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
        for owner, (_, lapses_at) in list(self._pending.items()):
            if now > lapses_at:
                self._pending.pop(owner, None)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return now + self._pause
