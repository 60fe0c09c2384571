"""Releases that nobody waits for: written in batches, and retried until they are committed.

Markers travel with them. No release is committed before a marker that was queued earlier, so
whoever gets a lock can see that its last holder is done.
"""

import logging
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf
from time import monotonic

from ..background import Background
from ..db import keys
from ..db.records import TIMEOUT, Grant, LockRequest
from ..db.store import Store, Write, batches
from ..errors import DBLockError, RowBlocked

logger = logging.getLogger("celery_dblock")

# While upserts come this close together, a release waits to share the next one's commit.
_SPACING = 0.008
_LONGEST_PAUSE = 0.25
_MOST_BATCHED = 32


class ReleaseQueue:
    def __init__(self, store: Store, on_released: Callable[[Sequence[Grant]], None]) -> None:
        self._store = store
        self._on_released = on_released
        self._pending: dict[str, tuple[Grant, float]] = {}
        self._markers: dict[str, float] = {}
        self._not_before = 0.0
        self._due = inf
        self._pause = _SPACING
        self._writer = Background("release", self._write_due)

    def __bool__(self) -> bool:
        return bool(self._pending or self._markers)

    def add(self, grant: Grant) -> None:
        self._pending[grant.owner] = grant, monotonic()
        self._write_by(0 if grant.awaited else self._not_before)

    def add_marker(self, key: str, seconds: float) -> None:
        self._markers[key] = seconds
        self._write_by(self._not_before)

    def expect_upserts(self) -> None:
        self._not_before = monotonic() + _SPACING

    def write_now(self, grant: Grant) -> bool:
        """Returns False if a row had passed to somebody else."""
        self._write_markers()
        was_held = self._store.release(grant)
        self._committed([grant])
        return was_held

    def make_way(self, requests: Sequence[LockRequest]) -> None:
        """Write the releases that would make these requests be refused."""
        if self._pending:
            wanted = {keys.subject(lock.key) for request in requests for lock in request.locks}
            for grant in self._grants():
                if not wanted.isdisjoint(map(keys.subject, grant.tokens)):
                    with suppress(RowBlocked):
                        self.write_now(grant)

    @contextmanager
    def batch(self, is_possible: bool, taken_keys: Container[str]) -> Iterator[list[Write]]:
        """Rows to add to an upsert. A release is its owner acquiring the row for no time at all."""
        grants, markers = self._grants(), self._markers.copy()
        if not is_possible or len(markers) > _MOST_BATCHED:
            grants, markers = [], {}
        writes = {key: Write(key, min_hold=seconds) for key, seconds in markers.items()}
        batched = []
        for grant in grants:
            fits = len(writes) < _MOST_BATCHED and not grant.release_alone
            if fits and not any(key in writes or key in taken_keys for key in grant.tokens):
                writes.update({key: Write(key, grant.owner, "", grant.pid) for key in grant.tokens})
                batched.append(grant)
        yield list(writes.values())
        for key in markers:
            self._markers.pop(key, None)
        self._committed(batched)

    def write(self) -> bool:
        """Returns whether all that was pending is committed."""
        grants, blocked = self._grants(), set()
        self._write_markers()
        for batch in batches(grants):
            blocked |= self._store.release_unlocked(batch)
            self._committed([grant for grant in batch if grant.owner not in blocked])
        return not blocked

    def _grants(self) -> list[Grant]:
        return [grant for grant, _ in list(self._pending.values())]

    def _write_markers(self) -> None:
        markers = self._markers.copy()
        self._store.mark(markers)
        for key in markers:
            self._markers.pop(key, None)

    def _committed(self, grants: Sequence[Grant]) -> None:
        for grant in grants:
            self._pending.pop(grant.owner, None)
        if not self:
            self._due = inf
        self._on_released(grants)

    def _write_by(self, due: float) -> None:
        self._due = min(self._due, due)
        self._writer.run_by(due)

    def _write_due(self) -> float:
        if not self or monotonic() < self._due < inf:
            # Staying awake while upserts come spares the next release a wake-up.
            due = self._due if self else self._not_before
            return due if due > monotonic() else 0 if self else inf
        self._due, self._not_before = inf, monotonic() + _SPACING
        try:
            is_written = self.write()
        except DBLockError as error:
            is_written = False
            if self._pause == _SPACING:
                logger.warning("Cannot release a lock, still trying: %s", error)
        if is_written:
            self._pause = _SPACING
            return min(self._due, self._not_before) if self else inf
        now = monotonic()
        for grant, added_at in list(self._pending.values()):
            # By now it has lapsed, even if a last renewal was under way.
            if now > added_at + grant.ttl + 2 * TIMEOUT:
                self._pending.pop(grant.owner, None)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return now + self._pause
