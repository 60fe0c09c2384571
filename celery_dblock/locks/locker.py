"""Locks without a task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..db import keys
from ..db.lanes import WaiterInfo
from ..db.records import LockInfo, LockRequest, describe_refusal
from ..db.store import Store
from ..errors import LockHeld
from ..values import DEFAULT_TABLE, DEFAULT_TTL, Duration, seconds, valid_tag
from .acquirer import Acquirer
from .lease import Hold, Lease
from .tags import Tags, locks_on

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine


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
        self._ttl = seconds("ttl", ttl)
        self._acquirer = Acquirer(url_or_engine, table, create_table, engine_options or {})

    def __repr__(self) -> str:
        return f"<Locker {self._acquirer.database.place}>"

    @contextmanager
    def hold(
        self, tag: Tags, *, ttl: Duration | None = None, wait: Duration = 0, limit: int = 1
    ) -> Iterator[Lease]:
        """Hold the tag for a block, or raise ``LockHeld``. Raises ``LeaseLost`` on exit if lost."""
        request = self._request(tag, ttl, limit)
        patience = seconds("wait", wait, allow_zero=True)
        if hold := self._acquirer.reentered(request.locks):
            hold.lease.check()
            yield hold.lease
        else:
            outcome = self._acquirer.acquire(request, patience)
            if not isinstance(outcome, Hold):
                raise LockHeld(describe_refusal(outcome))
            hold = outcome
            try:
                self._acquirer.enter(hold)
                yield hold.lease
            finally:
                hold.release(wait=True)
        if hold.lost:
            raise hold.error()

    def try_acquire(
        self,
        tag: Tags,
        *,
        ttl: Duration | None = None,
        wait: Duration = 0,
        renew: bool = True,
        limit: int = 1,
    ) -> Lease | None:
        """A lease, or None if the tag is held, even by the caller."""
        # It may outlive a task that takes it, so it must not pass for that task's own lock.
        request = self._request(tag, ttl, limit, renew=renew)._replace(task_id="")
        outcome = self._acquirer.acquire(request, seconds("wait", wait, allow_zero=True))
        return outcome.lease if isinstance(outcome, Hold) else None

    def locks(self) -> list[LockInfo]:
        """The live locks, cooldowns included, by tag."""
        return [row.info() for row in self._acquirer.taken_rows(keys.LOCK, keys.SHARE)]

    def waiters(self) -> list[WaiterInfo]:
        """The tasks that wait, by tag and then in the order in which they will run."""
        return [row.info() for row in self._acquirer.waiting_rows()]

    def force_release(self, tag: str) -> bool:
        """Free a tag whoever holds it, and say whether anybody did. The holder's lease is lost."""
        call = self._acquirer.manager.call
        return call(Store.evict, call(Store.blockers, valid_tag(tag)))

    def purge(self) -> int:
        """Delete the rows that have been free for over 10 seconds, and count them."""
        return self._acquirer.purge()

    def _request(
        self, tag: Tags, ttl: Duration | None, limit: int, renew: bool = True
    ) -> LockRequest:
        task_id, task_name = self._acquirer.current_task()
        return self._acquirer.request(
            locks_on(tag, limit),
            self._ttl if ttl is None else seconds("ttl", ttl),
            task_id=task_id,
            task_name=task_name,
            renew=renew,
        )


class LockerOn(Locker):
    """A Locker on an acquirer that exists already."""

    def __init__(self, acquirer: Acquirer, ttl: float = DEFAULT_TTL) -> None:
        self._acquirer, self._ttl = acquirer, ttl
