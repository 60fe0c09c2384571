"""Turns claims into leases: what a Locker and a locked task have in common."""

import os
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary, finalize

from ..db import keys
from ..db.records import Grant, Holders, LockRequest, Row
from ..db.store import PAGE, Store
from ..errors import StoreUnavailable
from .lease import Lease
from .manager import LeaseManager, LocalManager

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine

_CONNECTIONS = 8
_FIRST_POLL, _LONGEST_POLL = 0.002, 0.012
_POLLS_PER_WAIT = 100  # so a short wait, which is for a hand-over, looks more often

# What this thread or greenlet may re-enter. The thread is noted because contexts get copied.
_entered: ContextVar[tuple[tuple["Acquirer", int, Lease], ...]] = ContextVar("entered", default=())


class Acquirer:
    _owner_prefix = ""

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

    def new_owner(self, renew: bool) -> str:
        # Only renewed rows carry the keeper's prefix, by which its replacement finds them.
        return ((self._owner_prefix if renew else "") + os.urandom(16).hex())[:32]

    def claim(
        self, key: str, tag: str, ttl: float, renew: bool = True, **details: Any
    ) -> LockRequest:
        return LockRequest(
            key, tag, self.new_owner(renew), ttl, os.getpid(), renew=renew, **details
        )

    def acquire(
        self, claim: LockRequest, wait: float = 0, worth_waiting: Callable[[Holders], bool] = bool
    ) -> Lease | Holders:
        """With ``wait``, go on through refusals that are worth it, and through outages."""
        give_up_at = monotonic() + wait
        attempt = self._attempt(claim)
        if _should_retry(attempt, worth_waiting) and (left := give_up_at - monotonic()) > 0:
            longest = min(max(wait / _POLLS_PER_WAIT, _FIRST_POLL), _LONGEST_POLL)
            with self._process().turn_to_poll(claim.key, left):
                pause = _FIRST_POLL
                while True:
                    sleep(max(0, min(pause, give_up_at - monotonic())))
                    if isinstance(attempt, StoreUnavailable) and claim.min_hold and claim.task_id:
                        claim = claim._replace(displaces="own_cooldown")  # it may have begun one
                    # A new owner, since the release of a failed attempt may still be on its way.
                    attempt = self._attempt(claim._replace(owner=self.new_owner(claim.renew)))
                    if not _should_retry(attempt, worth_waiting) or monotonic() >= give_up_at:
                        break
                    pause = min(2 * pause, longest) * random.uniform(0.8, 1.2)
        if isinstance(attempt, StoreUnavailable):
            raise attempt
        return attempt

    def enter(self, lease: Lease) -> None:
        still_held = [entry for entry in _entered.get() if not entry[2]._released]
        _entered.set((*still_held, (self, threading.get_ident(), lease)))

    def reentered(self, tag: str) -> Lease | None:
        for acquirer, thread, lease in _entered.get():
            is_live = acquirer is self and not lease._released
            if is_live and thread == threading.get_ident() and lease.tag == tag:
                return lease if lease._grant.pid == os.getpid() else None
        return None

    def taken_rows(self, *kinds: str) -> list[Row]:
        rows = page = self.manager.call(Store.page, "")
        while len(page) == PAGE:
            page = self.manager.call(Store.page, page[-1].key)
            rows = rows + page
        wanted = [row for row in rows if keys.kind_of(row.key) in kinds]
        return sorted(wanted, key=attrgetter("tag"))

    def _attempt(self, claim: LockRequest) -> Lease | Holders | StoreUnavailable:
        manager = self.manager
        try:
            outcome = manager.take(claim)
        except StoreUnavailable as error:
            return error
        if not isinstance(outcome, Grant):
            return outcome
        lease = Lease(claim.tag, outcome, manager, self.database)
        if claim.renew and lease.lost:
            lease._end(wait=False)
            return StoreUnavailable(f"taking {claim.tag!r} took longer than its ttl allows")
        return lease

    def _process(self) -> "_Process":
        pid = os.getpid()
        return self._processes.get(pid) or self._processes.setdefault(
            pid, _Process(self._new_manager())
        )

    def _new_manager(self) -> LeaseManager:
        from ..db.connections import Connections

        connections = Connections(self.database, _CONNECTIONS)
        finalize(self, connections.disconnect).atexit = False  # leases are still released at exit
        return LocalManager(connections)


def _should_retry(
    attempt: Lease | Holders | StoreUnavailable, worth_waiting: Callable[[Holders], bool]
) -> bool:
    if isinstance(attempt, list):
        return worth_waiting(attempt)
    return isinstance(attempt, StoreUnavailable)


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
