"""Locks without a task."""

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

from . import keys
from .custody import Custody, LocalCustody
from .errors import LockHeld, StoreUnavailable
from .lease import Lease
from .records import Claim, Grant, Holders, LockInfo, Row, describe_refusal
from .store import PAGE, Store
from .values import DEFAULT_TABLE, DEFAULT_TTL, Duration, seconds, valid_limit, valid_tag

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine

_CONNECTIONS = 8
_FIRST_POLL, _LONGEST_POLL = 0.002, 0.018
_PURGE_REST = 1.5  # for each unit of time that a batch took, so that most takes do not meet one

# What this thread or greenlet may re-enter. The thread is noted because contexts get copied.
_entered: ContextVar[tuple[tuple["Locker", int, Lease], ...]] = ContextVar("entered", default=())


class Locker:
    """Takes locks in one table. Safe to share between threads, and across a fork."""

    def __init__(
        self,
        url_or_engine: "str | URL | Engine",
        *,
        ttl: Duration = DEFAULT_TTL,
        table: str = DEFAULT_TABLE,
        create_table: bool = True,
        engine_options: Mapping[str, Any] | None = None,
    ) -> None:
        from .database import Database  # SQLAlchemy is slow to import, and senders seldom need it

        self._ttl = seconds("ttl", ttl)
        self._database = Database(url_or_engine, table, create_table, engine_options or {})
        # By pid. A fork keeps its parent's entry, since closing those connections would hurt it.
        self._processes: dict[int, _Process] = {}

    def __repr__(self) -> str:
        return f"<Locker {self._database.place}>"

    @contextmanager
    def hold(
        self, tag: str, *, ttl: Duration | None = None, wait: Duration = 0, limit: int = 1
    ) -> Iterator[Lease]:
        """Hold the tag for a block, or raise ``LockHeld``. Raises ``LeaseLost`` on exit if lost."""
        claim = self._lock_claim(tag, ttl, limit)
        patience = seconds("wait", wait, allow_zero=True)
        if lease := self._reentered(claim.tag):
            lease.check()
            yield lease
        else:
            outcome = self._acquire(claim, patience)
            if not isinstance(outcome, Lease):
                raise LockHeld(describe_refusal(claim.tag, outcome))
            lease = outcome
            try:
                self._enter(lease)
                yield lease
            finally:
                lease.release()
        if lease.lost:
            lease.check()

    def try_acquire(
        self,
        tag: str,
        *,
        ttl: Duration | None = None,
        wait: Duration = 0,
        renew: bool = True,
        limit: int = 1,
    ) -> Lease | None:
        """A lease, or None if the tag is held, even by the caller."""
        # It may outlive a task that takes it, so it must not pass for that task's own lock.
        claim = self._lock_claim(tag, ttl, limit, renew=renew)._replace(task_id="")
        outcome = self._acquire(claim, seconds("wait", wait, allow_zero=True))
        return outcome if isinstance(outcome, Lease) else None

    def locks(self) -> list[LockInfo]:
        """The live locks, cooldowns included, by tag."""
        return [row.info() for row in self._taken_rows(keys.LOCK)]

    def force_release(self, tag: str) -> bool:
        """Free a tag whoever holds it, and say whether anybody did. The holder's lease is lost."""
        return self._custody.ask(Store.evict, self._custody.ask(Store.blockers, valid_tag(tag)))

    def purge(self) -> int:
        """Delete the rows that have been free for over 10 seconds, and count them."""
        total = 0
        after: str | None = ""
        while after is not None:
            began = monotonic()
            deleted, after = self._custody.ask(Store.purge_batch, after)
            total += deleted
            if after is not None:
                sleep(_PURGE_REST * (monotonic() - began))
        return total

    # The rest is shared with the package's other layers.

    @property
    def _process(self) -> "_Process":
        pid = os.getpid()
        return self._processes.get(pid) or self._processes.setdefault(
            pid, _Process(self._new_custody())
        )

    @property
    def _custody(self) -> Custody:
        return self._process.custody

    def _new_custody(self) -> Custody:
        from .connections import Connections

        connections = Connections(self._database, _CONNECTIONS)
        finalize(self, connections.disconnect).atexit = False  # leases are still released at exit
        return LocalCustody(connections)

    def _current_task(self) -> tuple[str, str]:
        """The id and name to record as the holder."""
        return "", ""

    def _new_owner(self, renew: bool) -> str:
        # Only renewed rows carry the keeper's prefix, by which its replacement finds them.
        return ((self._custody.owner_prefix if renew else "") + os.urandom(16).hex())[:32]

    def _claim(self, key: str, tag: str, ttl: float, renew: bool = True, **details: Any) -> Claim:
        return Claim(key, tag, self._new_owner(renew), ttl, os.getpid(), renew=renew, **details)

    def _lock_claim(self, tag: str, ttl: Duration | None, limit: int, renew: bool = True) -> Claim:
        tag = valid_tag(tag)
        task_id, task_name = self._current_task()
        return self._claim(
            keys.make(tag, keys.LOCK, 0),
            tag,
            self._ttl if ttl is None else seconds("ttl", ttl),
            task_id=task_id,
            task_name=task_name,
            limit=valid_limit(limit),
            renew=renew,
        )

    def _acquire(
        self, claim: Claim, wait: float = 0, worth_waiting: Callable[[Holders], bool] = bool
    ) -> Lease | Holders:
        """With ``wait``, go on through refusals that are worth it, and through outages."""
        give_up_at = monotonic() + wait
        attempt = self._attempt(claim)
        if _should_retry(attempt, worth_waiting) and (left := give_up_at - monotonic()) > 0:
            with self._process.turn_to_poll(claim.key, left):
                pause, longest = _FIRST_POLL, min(max(wait / 100, _FIRST_POLL), _LONGEST_POLL)
                while True:
                    sleep(max(0, min(pause, give_up_at - monotonic())))
                    if isinstance(attempt, StoreUnavailable) and claim.min_hold and claim.task_id:
                        claim = claim._replace(displaces="own_cooldown")  # it may have begun one
                    # A new owner, since the release of a failed attempt may still be on its way.
                    attempt = self._attempt(claim._replace(owner=self._new_owner(claim.renew)))
                    if not _should_retry(attempt, worth_waiting) or monotonic() >= give_up_at:
                        break
                    pause = min(2 * pause, longest) * random.uniform(0.8, 1.2)
        if isinstance(attempt, StoreUnavailable):
            raise attempt
        return attempt

    def _attempt(self, claim: Claim) -> Lease | Holders | StoreUnavailable:
        custody = self._custody
        try:
            outcome = custody.take(claim)
        except StoreUnavailable as error:
            return error
        if not isinstance(outcome, Grant):
            return outcome
        lease = Lease(claim.tag, outcome, custody, self._database)
        if claim.renew and lease.lost:
            lease._end(wait=False)
            return StoreUnavailable(f"taking {claim.tag!r} took longer than its ttl allows")
        return lease

    def _enter(self, lease: Lease) -> None:
        still_held = [entry for entry in _entered.get() if not entry[2]._released]
        _entered.set((*still_held, (self, threading.get_ident(), lease)))

    def _reentered(self, tag: str) -> Lease | None:
        for locker, thread, lease in _entered.get():
            mine = locker is self and thread == threading.get_ident()
            if mine and lease.tag == tag and not lease._released:
                return lease if lease._grant.pid == os.getpid() else None
        return None

    def _taken_rows(self, *kinds: str) -> list[Row]:
        rows = page = self._custody.ask(Store.page, "")
        while len(page) == PAGE:
            page = self._custody.ask(Store.page, page[-1].key)
            rows = rows + page
        wanted = [row for row in rows if keys.kind_of(row.key) in kinds]
        return sorted(wanted, key=attrgetter("tag"))


def _should_retry(
    attempt: Lease | Holders | StoreUnavailable, worth_waiting: Callable[[Holders], bool]
) -> bool:
    if isinstance(attempt, list):
        return worth_waiting(attempt)
    return isinstance(attempt, StoreUnavailable)


class _Process:
    """What a Locker has in one process."""

    def __init__(self, custody: Custody) -> None:
        self.custody = custody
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
