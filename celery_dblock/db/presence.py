"""What a process knows of a table's existence, and so when it may create or add to it.

A table that was never seen is created at once. One that vanishes may be under restore, and its
locks' holders are still at work. It is created again only after ``ttl``, when they have all
stopped. If somebody else brings it back sooner, inserts wait until the holders whose rows are
gone have found out and stopped; that also leaves the restore time to put its rows back.
"""

from math import inf
from time import monotonic

from .records import RENEW_AFTER, STOP_GRACE

_RETRY_REFUSED_CREATE_AFTER = 10


class Presence:
    """``began`` is when the reporting statement was sent: threads report out of order."""

    def __init__(self) -> None:
        self.is_present = False
        self.refusal: Exception | None = None  # of the last CREATE
        self._found_at = self._missed_at = self._refused_at = self._settled_at = -inf
        self._dropped_at: float | None = None

    @property
    def is_dropped(self) -> bool:
        return self._dropped_at is not None

    def found(self, began: float, ttl: float) -> None:
        if began < self._missed_at:
            return
        self._found_at = monotonic()
        if self.is_dropped:
            holders_stopped_at = self._found_at + ttl * (RENEW_AFTER + STOP_GRACE) + 1
            self._settled_at = min(holders_stopped_at, self._missed_at + ttl)
        self.is_present, self._dropped_at, self.refusal = True, None, None

    def missed(self, began: float) -> None:
        if began < self._found_at:
            return
        self._missed_at = monotonic()
        if self.is_present:
            self.is_present, self._dropped_at = False, self._missed_at

    def created(self) -> None:
        self._dropped_at = None

    def refused(self, error: Exception) -> None:
        self.refusal, self._refused_at = error, monotonic()

    def until_create(self, ttl: float) -> float:
        """Seconds until a CREATE may be tried."""
        dropped_at = -inf if self._dropped_at is None else self._dropped_at
        due = max(dropped_at + ttl, self._refused_at + _RETRY_REFUSED_CREATE_AFTER)
        return max(0, due - monotonic())

    def until_insert(self) -> float:
        """Seconds until a table that came back may be added to."""
        return max(0, self._settled_at - monotonic())
