"""A held lock: what its holder sees, and what this package needs of it."""

import os
from collections.abc import Sequence
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..db import fence as sqlalchemy_fence
from ..db.records import RENEW_AFTER, Grant, Lock
from ..errors import LeaseLost
from .manager import LeaseManager

if TYPE_CHECKING:
    from ..db.database import Database


class Hold:
    """A grant in the process that holds it. Once lost or released it stays so."""

    def __init__(
        self, locks: Sequence[Lock], grant: Grant, manager: LeaseManager, database: "Database"
    ) -> None:
        self.locks = locks
        self.grant = grant
        self.manager = manager
        self.database = database
        self.released = False

    @cached_property
    def lease(self) -> "Lease":
        return Lease(self)

    @property
    def tag(self) -> str:
        return self.locks[0].tag

    @property
    def lost(self) -> bool:
        grant = self.grant
        if not grant.lost and not self.released and (now := monotonic()) >= grant.deadline:
            if grant.pid != os.getpid():
                return True  # a fork hears of no renewals
            self.manager.confirm(grant)
            if now >= grant.deadline:
                grant.lost = True
        return grant.lost

    def covers(self, locks: Sequence[Lock]) -> bool:
        held = {lock.key: lock for lock in self.locks}
        return all(lock.key in held and lock.shared >= held[lock.key].shared for lock in locks)

    def release(self, *, wait: bool) -> None:
        grant = self.grant
        if self.released or grant.pid != os.getpid():
            return
        lost = self.lost
        grant.on_lost = None
        if wait:
            lost |= not self.manager.release(grant)
        else:
            self.manager.release_soon(grant)
        self.released, grant.lost = True, lost

    def forget(self) -> None:
        """End it without a release, since its rows have been transferred."""
        if not self.released:
            self.released = True
            self.manager.forget(self.grant)

    def error(self) -> LeaseLost:
        if self.released and not self.grant.lost:
            return LeaseLost(f"the lease on {self.tag!r} was already released")
        return LeaseLost(
            f"the lease on {self.tag!r} was lost: it was not renewed in time, "
            f"or was released by force"
        )


class Lease:
    """One acquisition of a tag, or of several. To lose one of them is to lose all."""

    def __init__(self, hold: Hold) -> None:
        self._hold = hold

    def __repr__(self) -> str:
        return f"<Lease {self.tag!r} token={self.token}>"

    @property
    def tag(self) -> str:
        return self._hold.tag

    @property
    def token(self) -> int:
        """Rises with each acquisition of the tag, so a resource can turn away an older holder."""
        return next(iter(self._hold.grant.tokens.values()))

    @property
    def tokens(self) -> dict[str, int]:
        """Each tag's token."""
        tags = (lock.tag for lock in self._hold.locks)
        return dict(zip(tags, self._hold.grant.tokens.values(), strict=True))

    @property
    def lost(self) -> bool:
        """Whether somebody else may have taken a tag before this lease was released."""
        return self._hold.lost

    def check(self) -> None:
        """Raise ``LeaseLost`` unless the lease is still held."""
        if self._hold.lost or self._hold.released:
            raise self._hold.error()

    def release(self) -> None:
        """Free the tag, if this lease still has it. A failed write is retried in the background."""
        self._hold.release(wait=True)

    def fence(self, connection_or_session: Any) -> None:
        """Let the caller's open transaction commit only if the lease is still held.

        Otherwise the transaction is rolled back and ``LeaseLost`` raised. Call it just before
        the commit: until then, the lease cannot be renewed.
        """
        way = _way_to_fence(connection_or_session)
        way.require_usable(connection_or_session)
        hold, grant = self._hold, self._hold.grant
        grant.release_alone = True
        held = not hold.released and not hold.lost
        overdue = monotonic() > grant.renewed_at + 2 * grant.ttl * RENEW_AFTER
        if held and overdue and grant.renew and grant.pid == os.getpid():
            hold.manager.renew_now(grant)  # fences in quick succession leave renewals no gap
        call = hold.manager.call if grant.pid == os.getpid() else None
        keys = list(grant.tokens)
        if not held or not way.fence(hold.database, connection_or_session, keys, grant.owner, call):
            way.roll_back(connection_or_session)
            raise hold.error()


def _way_to_fence(connection_or_session: Any) -> Any:
    if not hasattr(connection_or_session, "in_atomic_block"):
        return sqlalchemy_fence
    from ..django import fence  # Django is optional

    return fence
