"""Keeps grants alive, and says when one can no longer be trusted."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic

from ..background import Background
from ..db.records import MICROSECONDS, RENEW_AFTER, STOP_GRACE, Grant
from ..db.store import Store, batches
from ..errors import DBLockError
from .long_holds import LongHolds

logger = logging.getLogger("celery_dblock")

_STOP_POLL = 1.0  # a task that is asked to stop must hear of it well within two seconds


class Renewer:
    """``alarm(grant, again)`` is called on a loss or a request to stop, then after each grace."""

    def __init__(self, store: Store, alarm: Callable[[Grant, bool], None]) -> None:
        self.grants: dict[str, Grant] = {}
        self.long_holds = LongHolds(store)
        self._store = store
        self._alarm = alarm
        self._alarmed_at: dict[str, float] = {}
        self._failing = False
        # Two threads, so that a renewal which hangs cannot delay the alarm.
        self._renewals = Background("renewal", self._renew_due)
        self._deadlines = Background("deadlines", self._sound_alarms)
        self._stops = Background("stops", self._poll_stops)

    def add(self, grant: Grant) -> None:
        self.grants[grant.owner] = grant
        self._renewals.run_by(grant.renewed_at + grant.ttl * RENEW_AFTER)
        self._deadlines.run_by(grant.deadline)
        self._stops.run_by(grant.renewed_at + _STOP_POLL)

    def renew(self, grants: Sequence[Grant], *, wait: bool = False) -> None:
        sent_at = monotonic()
        time_left = self._store.renew(grants, wait=wait)
        for grant in grants:
            if time_left is None:
                grant.renewed_at = max(grant.renewed_at, sent_at)
            elif grant.owner in time_left:
                spent = max(0, grant.ttl - time_left[grant.owner] / MICROSECONDS)
                grant.renewed_at = max(grant.renewed_at, sent_at - spent)
            else:
                grant.lost = True
                self._deadlines.run_by(0)

    def _renew_due(self) -> float:
        now = monotonic()
        # Those that are half due come along, so that leases gather into few statements.
        due = [g for g in self._trusted() if now >= g.renewed_at + g.ttl * RENEW_AFTER / 2]
        try:
            for batch in batches(due):
                self.renew(batch)
            self._failing = False
        except DBLockError as error:  # this means "unknown", not "lost"
            if not self._failing:
                logger.warning("Cannot renew %d lock(s), still trying: %s", len(due), error)
            self._failing = True
        now = monotonic()
        return min(
            (
                max(grant.renewed_at + grant.ttl * RENEW_AFTER, now + min(grant.ttl / 50, 0.5))
                for grant in self._trusted()
            ),
            default=inf,
        )

    def _poll_stops(self) -> float:
        now = monotonic()
        grants = [grant for grant in self._trusted() if grant.stops_holder and not grant.stopped]
        with suppress(DBLockError):  # the renewals report an outage
            owners = self._store.owners_to_stop() if grants else ()
            for grant in grants:
                if grant.owner in owners:
                    grant.stopped = True
                    self._deadlines.run_by(0)
            self.long_holds.check(self._trusted())
        return now + _STOP_POLL if self.grants else inf

    def _trusted(self) -> list[Grant]:
        return [grant for grant in list(self.grants.values()) if not grant.lost]

    def _sound_alarms(self) -> float:
        now, due = monotonic(), inf
        alarmed_at = {}
        for grant in list(self.grants.values()):
            if now >= grant.deadline:
                grant.lost = True
            if not grant.lost:
                due = min(due, grant.deadline)
                if not grant.stopped:
                    continue
            grace = grant.ttl * STOP_GRACE
            last = self._alarmed_at.get(grant.owner)
            if (last is None or now >= last + grace) and grant.owner in self.grants:
                self._alarm(grant, last is not None)
                last = now
            alarmed_at[grant.owner] = last or now
            due = min(due, (last or now) + grace)
        self._alarmed_at = alarmed_at
        return due
