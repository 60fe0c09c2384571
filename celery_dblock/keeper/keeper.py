"""What the keeper does for its clients, and to them."""

import logging
import os
import signal
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import groupby
from math import inf
from operator import attrgetter
from time import monotonic
from typing import Any

from ..background import Background
from ..db.connections import Connections
from ..db.database import Database
from ..db.records import MICROSECONDS, Grant, LockRequest
from ..errors import DBLockError
from ..locks.manager import Event, LocalManager, Reservation
from . import marks, processes
from .wire import STOP_SIGNALS

logger = logging.getLogger("celery_dblock")

_CALLER_CONNECTIONS = 2  # with the two for maintenance, four for the whole worker
_EXIT_WAIT = 0.05  # for killed subprocesses; slower ones are looked at again in the next round


class Keeper:
    def __init__(
        self, database: Database, worker_pid: int, owner_prefix: str, relay: Callable[[Event], None]
    ) -> None:
        self.relay = relay
        self.manager = LocalManager(
            Connections(database, _CALLER_CONNECTIONS), relay, self._stop_holder
        )
        self.grants = self.manager.renewer.grants
        self._worker_pid = worker_pid
        self._owner_prefix = owner_prefix
        self.is_recovering = False
        self._recovered: set[str] = set()
        self._overdue: deque[Grant] = deque()
        self._ender = Background("subprocesses", self._end_overdue)

    # Requests, by name.

    def call(self, statement: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.manager.call(statement, *args, **kwargs)

    def transfer(self, reservation: Reservation, request: LockRequest) -> list[Grant | None]:
        return [self.manager.transfer(reservation, request)]

    def forget(self, grant: Grant) -> None:
        self.manager.forget(grant)

    def mark_soon(self, key: str, seconds: float) -> None:
        self.manager.mark_soon(key, seconds)

    def release(self, grant: Grant) -> bool:
        return self.manager.release(grant)

    def renew_now(self, grant: Grant) -> None:
        self.manager.renew_now(self.grants.get(grant.owner, grant))

    def report(self, owners: Collection[str]) -> dict[str, tuple[float, bool, bool]]:
        """When each was last renewed, and whether it is lost or stopped. Only for known owners."""
        known = (self.grants.get(owner) for owner in owners)
        return {
            grant.owner: (grant.renewed_at, grant.lost, grant.stopped) for grant in known if grant
        }

    def reconcile(
        self, pid: int, owners: set[str], as_of: float
    ) -> tuple[dict[str, tuple[float, bool, bool]], set[str]]:
        """Release what the process no longer wants; report, and name what it should introduce."""
        for grant in list(self.grants.values()):
            if grant.pid == pid and grant.known_since < as_of and grant.owner not in owners:
                grant.release_alone = True
                self.manager.release_soon(grant)
        report = self.report(owners)
        return report, (owners - report.keys()) | (owners & self._recovered)

    def release_soon(self, grant: Grant) -> None:
        self.manager.release_soon(grant)

    def adopt(self, grants: list[Grant]) -> None:
        for grant in grants:
            if known := self.grants.get(grant.owner):
                known.stops_holder = grant.stops_holder
            else:
                self.manager.renewer.add(grant)
            self._recovered.discard(grant.owner)

    # Its own duties.

    def recover(self) -> None:
        """Take over a dead keeper's rows, even for holders too busy or stopped to speak up."""
        self.is_recovering = True
        Background("recovery", self._recover).run_by(0)

    def holder_pids(self) -> set[int]:
        return {grant.pid for grant in list(self.grants.values())}

    def release_dead(self, pids: Collection[int]) -> None:
        """A dead holder's locks are kept, and renewed, until its subprocesses are gone too."""
        for pid in pids:
            held = [grant for grant in list(self.grants.values()) if grant.pid == pid]
            if _end_subprocesses(held):
                for grant in held:
                    grant.release_alone = True  # it may have died with a fence open
                    self.manager.release_soon(grant)

    def _recover(self) -> float:
        asked_at = monotonic()
        try:
            rows = self.manager.store.owned_by(self._owner_prefix)
        except DBLockError:
            return monotonic() + 0.25
        for owner, group in groupby(sorted(rows, key=attrgetter("owner")), attrgetter("owner")):
            if owner not in self.grants:
                row, *_ = own = sorted(group, key=attrgetter("expires_at"))
                ttl = row.ttl / MICROSECONDS
                renewed_at = asked_at + (row.expires_at - row.now) / MICROSECONDS - ttl
                tokens = {each.key: each.token for each in own}
                self._recovered.add(owner)
                self.manager.renewer.add(
                    Grant(tokens, owner, ttl, row.pid, renewed_at, row.task_id, release_alone=True)
                )
        self.is_recovering = False
        return inf

    def _stop_holder(self, grant: Grant, again: bool) -> None:
        if not grant.stops_holder:
            return
        if grant.stopped and not again:
            self.relay({"stopped": grant.task_id})
        # The worker's main process runs other tasks too, which a kill would lose.
        kill = again and grant.pid != self._worker_pid
        if kill:
            logger.error("Killing process %d: it was told to stop and did not", grant.pid)
        with suppress(ProcessLookupError, PermissionError):
            for number in (signal.SIGKILL,) if kill else STOP_SIGNALS[: 2 if again else 1]:
                os.kill(grant.pid, number)
        if again:  # the body may be waiting for a subprocess, in a call that no signal ends
            self._overdue.append(grant)
            self._ender.run_by(0)

    def _end_overdue(self) -> float:
        """On a thread, so that no alarm waits and leases that are lost together share a search."""
        _end_subprocesses([self._overdue.popleft() for _ in range(len(self._overdue))])
        return inf


def _end_subprocesses(grants: Collection[Grant]) -> bool:
    wanted = {marks.of_owner(grant.owner) for grant in grants}
    return processes.end_marked(wanted, {grant.pid for grant in grants}, _EXIT_WAIT)
