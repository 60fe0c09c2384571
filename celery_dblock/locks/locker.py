"""Locks without a task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from ..db import keys
from ..db.records import LockInfo, LockRequest, describe_refusal
from ..db.store import Store
from ..errors import LockHeld
from ..values import DEFAULT_TABLE, DEFAULT_TTL, Duration, seconds, valid_limit, valid_tag
from .acquirer import Acquirer
from .lease import Lease

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine

_PURGE_REST = 1.5  # for each unit of time that a batch took, so that most takes do not meet one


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

    @classmethod
    def _sharing(cls, acquirer: Acquirer, ttl: float) -> "Locker":
        locker = object.__new__(cls)
        locker._acquirer, locker._ttl = acquirer, ttl
        return locker

    def __repr__(self) -> str:
        return f"<Locker {self._acquirer.database.place}>"

    @contextmanager
    def hold(
        self, tag: str, *, ttl: Duration | None = None, wait: Duration = 0, limit: int = 1
    ) -> Iterator[Lease]:
        """Hold the tag for a block, or raise ``LockHeld``. Raises ``LeaseLost`` on exit if lost."""
        claim = self._claim(tag, ttl, limit)
        patience = seconds("wait", wait, allow_zero=True)
        if lease := self._acquirer.reentered(claim.tag):
            lease.check()
            yield lease
        else:
            outcome = self._acquirer.acquire(claim, patience)
            if not isinstance(outcome, Lease):
                raise LockHeld(describe_refusal(claim.tag, outcome))
            lease = outcome
            try:
                self._acquirer.enter(lease)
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
        claim = self._claim(tag, ttl, limit, renew=renew)._replace(task_id="")
        outcome = self._acquirer.acquire(claim, seconds("wait", wait, allow_zero=True))
        return outcome if isinstance(outcome, Lease) else None

    def locks(self) -> list[LockInfo]:
        """The live locks, cooldowns included, by tag."""
        return [row.info() for row in self._acquirer.taken_rows(keys.LOCK)]

    def force_release(self, tag: str) -> bool:
        """Free a tag whoever holds it, and say whether anybody did. The holder's lease is lost."""
        ask = self._acquirer.manager.call
        return ask(Store.evict, ask(Store.blockers, valid_tag(tag)))

    def purge(self) -> int:
        """Delete the rows that have been free for over 10 seconds, and count them."""
        total = 0
        after: str | None = ""
        while after is not None:
            began = monotonic()
            deleted, after = self._acquirer.manager.call(Store.purge_batch, after)
            total += deleted
            if after is not None:
                sleep(_PURGE_REST * (monotonic() - began))
        return total

    def _claim(self, tag: str, ttl: Duration | None, limit: int, renew: bool = True) -> LockRequest:
        tag = valid_tag(tag)
        task_id, task_name = self._acquirer.current_task()
        return self._acquirer.claim(
            keys.make(tag, keys.LOCK, 0),
            tag,
            self._ttl if ttl is None else seconds("ttl", ttl),
            task_id=task_id,
            task_name=task_name,
            limit=valid_limit(limit),
            renew=renew,
        )
