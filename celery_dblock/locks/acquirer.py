"""Turns requests into held locks: what a Locker and a locked task have in common."""

import os
import random
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from operator import attrgetter
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary, finalize

from ..db import keys, waiters
from ..db.lanes import Waiter
from ..db.records import FOR_WAITER, STUCK_AFTER, Grant, Holders, Lock, LockRequest, Row
from ..db.store import PAGE, Store
from ..errors import ConfigurationError, DBLockError, StoreUnavailable
from .lease import Hold
from .manager import Event, LeaseManager, LocalManager, Reservation

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine

_CONNECTIONS = 8
_FIRST_POLL, _LONGEST_POLL = 0.002, 0.012
_POLLS_PER_WAIT = 100  # so a short wait, which is for a hand-over, polls more often
_STOP_LIFE = 30
_PURGE_REST = 1.5  # for each unit of time that a batch took, so that few upserts meet one

# What this thread or greenlet may re-enter. The thread is noted because contexts get copied.
_entered: ContextVar[tuple[tuple["Acquirer", int, Hold], ...]] = ContextVar("entered", default=())


def is_passing(setback: Holders | DBLockError) -> bool:
    return not isinstance(setback, ConfigurationError)


class Acquirer:
    owner_prefix = ""  # the keeper's, inside a worker that has one

    def __init__(
        self,
        source: "str | URL | Engine",
        table: str,
        create_table: bool,
        engine_options: Mapping[str, Any],
    ) -> None:
        from ..db.database import (
            Database,  # SQLAlchemy is slow to import, and senders seldom need it
        )

        self.database = Database(source, table, create_table, engine_options)
        # By pid. A fork keeps its parent's entry, since closing those connections would hurt it.
        self._processes: dict[int, _Process] = {}

    @property
    def manager(self) -> LeaseManager:
        return self._process().manager

    def current_task(self) -> tuple[str, str]:
        """The id and name to record as the holder."""
        return "", ""

    def request(
        self, locks: tuple[Lock, ...], ttl: float, kind: str = "", **details: Any
    ) -> LockRequest:
        """``kind`` marks a reservation."""
        owner = self._new_owner(details.get("renew", True), kind)
        return LockRequest(locks, owner, ttl, os.getpid(), **details)

    def acquire(
        self,
        request: LockRequest,
        wait: float = 0,
        is_passing: Callable[[Holders | DBLockError], bool] = is_passing,
    ) -> Hold | Holders:
        """With ``wait``, try again for as long as the setback is a passing one."""
        give_up_at = monotonic() + wait
        (attempt,) = self.acquire_each([request])
        if (
            not isinstance(attempt, Hold)
            and is_passing(attempt)
            and (left := give_up_at - monotonic()) > 0
        ):
            longest = min(max(wait / _POLLS_PER_WAIT, _FIRST_POLL), _LONGEST_POLL)
            with self._process().turn_to_poll(request.locks[0].key, left):
                pause = _FIRST_POLL
                while True:
                    if self.owner_prefix and isinstance(attempt, list):
                        self.pass_stuck_waiters(attempt)  # one may be in need of this very slot
                    sleep(max(0, min(pause, give_up_at - monotonic())))
                    # A new owner, since the release of a failed attempt may still be on its way.
                    again = request._replace(owner=self._new_owner(request.renew))
                    (attempt,) = self.acquire_each([again])
                    if (
                        isinstance(attempt, Hold)
                        or not is_passing(attempt)
                        or monotonic() >= give_up_at
                    ):
                        break
                    pause = min(2 * pause, longest) * random.uniform(0.8, 1.2)
        if isinstance(attempt, DBLockError):
            raise attempt
        return attempt

    def acquire_each(self, requests: Sequence[LockRequest]) -> list[Hold | Holders | DBLockError]:
        """One try for each, in one commit if possible."""
        return [
            self._hold(request, outcome) if isinstance(outcome, Grant) else outcome
            for request, outcome in zip(requests, self.manager.acquire(requests), strict=True)
        ]

    def transfer(self, reservation: Reservation, request: LockRequest) -> Hold | None:
        grant = self.manager.transfer(reservation, request)
        outcome = self._hold(request, grant) if grant else None
        if isinstance(outcome, DBLockError):
            raise outcome
        return outcome

    def stop(self, holders: Holders) -> None:
        """Ask for these holders' tasks to be stopped. Each keeps its lock until it has ended."""
        owners = {row.owner for row in holders if row.running and not row.reserved}
        self.manager.call(Store.mark, {keys.STOP + owner: _STOP_LIFE for owner in owners})

    def purge(self) -> int:
        total = 0
        after: str | None = ""
        while after is not None:
            began = monotonic()
            deleted, after = self.manager.call(Store.purge_batch, after)
            total += deleted
            if after is not None:
                sleep(_PURGE_REST * (monotonic() - began))
        with suppress(ConfigurationError):  # locks work without the waiters' table
            self.manager.call(waiters.purge)
        return total

    def enter(self, hold: Hold) -> None:
        still_held = [entry for entry in _entered.get() if not entry[2].released]
        _entered.set((*still_held, (self, threading.get_ident(), hold)))

    def reentered(self, locks: Sequence[Lock]) -> Hold | None:
        for acquirer, thread, hold in _entered.get():
            is_live = acquirer is self and not hold.released
            if is_live and thread == threading.get_ident() and hold.covers(locks):
                return hold if hold.grant.pid == os.getpid() else None
        return None

    def taken_rows(self, *kinds: str) -> list[Row]:
        rows = page = self.manager.call(Store.page, "")
        while len(page) == PAGE:
            page = self.manager.call(Store.page, page[-1].key)
            rows = rows + page
        wanted = [row for row in rows if keys.kind_of(row.key) in kinds]
        return sorted(wanted, key=attrgetter("tag"))

    def waiting_rows(self, digests: Collection[str] = ()) -> list[Waiter]:
        """Those of every tag or of these, by tag and then in the order in which they will run."""
        call = self.manager.call
        rows = page = call(waiters.page, ("", ""), digests)
        while len(page) == PAGE:
            page = call(waiters.page, (page[-1].attempt, page[-1].lane), digests)
            rows = rows + page
        # With acks_late, the row stays while its task runs.
        if fetched := {row.digest for row in rows if row.claimed}:
            holders = call(Store.holders, fetched)
            running = {row.task_id for row in holders if row.running and not row.reserved}
            rows = [row for row in rows if not (row.claimed and row.task_id in running)]
        return sorted(rows, key=attrgetter("tag", "priority", "since", "sent_at", "attempt"))

    @staticmethod
    def on_event(event: Event) -> None:
        """What a manager in this process has for a worker's main process."""

    def _new_owner(self, renew: bool, kind: str = "") -> str:
        # Only renewed rows carry the keeper's prefix, by which its replacement finds them.
        return ((self.owner_prefix if renew else "") + kind + os.urandom(16).hex())[:32]

    def _hold(self, request: LockRequest, grant: Grant) -> Hold | StoreUnavailable:
        hold = Hold(request.locks, grant, self.manager, self.database)
        if request.renew and hold.lost:
            grant.unused = True
            hold.release(wait=False)
            return StoreUnavailable(f"acquiring {hold.tag!r} took longer than its ttl allows")
        return hold

    def pass_stuck_waiters(self, holders: Holders) -> None:
        """Send back to the table the waiters that have long had these rows reserved."""
        stuck = [r for r in holders if FOR_WAITER in r.owner and r.age > STUCK_AFTER]
        if stuck:
            with suppress(StoreUnavailable):
                task_ids = {row.task_id for row in stuck}
                claims = self.manager.call(Store.read, (), [keys.CLAIM])
                stuck += [row for row in claims if row.task_id in task_ids]
                self.manager.call(Store.evict, stuck)

    def _process(self) -> "_Process":
        pid = os.getpid()
        return self._processes.get(pid) or self._processes.setdefault(
            pid, _Process(self._new_manager())
        )

    def _new_manager(self) -> LeaseManager:
        from ..db.connections import Connections

        connections = Connections(self.database, _CONNECTIONS)
        finalize(self, connections.disconnect).atexit = False  # leases are still released at exit
        return LocalManager(connections, self.on_event)


class _Process:
    """What a Locker has in one process."""

    def __init__(self, manager: LeaseManager) -> None:
        self.manager = manager
        self._turns: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()

    @contextmanager
    def turn_to_poll(self, key: str, timeout: float) -> Iterator[None]:
        """One waiter at a time polls for a tag, however many threads or greenlets want it."""
        turn = self._turns.setdefault(key, threading.Semaphore())
        mine = turn.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))
        try:
            yield
        finally:
            if mine:
                turn.release()
