"""A held lock."""

import os
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..db.records import RENEW_AFTER, Grant
from ..errors import LeaseLost
from .manager import LeaseManager

if TYPE_CHECKING:
    from ..db.database import Database


class Lease:
    """One acquisition of a tag. Once lost or released it stays so."""

    def __init__(self, tag: str, grant: Grant, manager: LeaseManager, database: "Database") -> None:
        self._tag = tag
        self._grant = grant
        self._manager = manager
        self._database = database
        self._released = False

    def __repr__(self) -> str:
        return f"<Lease {self.tag!r} token={self.token}>"

    @property
    def tag(self) -> str:
        return self._tag

    @property
    def token(self) -> int:
        """Rises with each acquisition of the tag, so a resource can turn away an older holder."""
        return self._grant.token

    @property
    def lost(self) -> bool:
        """Whether somebody else may have taken the tag before this lease was released."""
        grant = self._grant
        if not grant.lost and not self._released and (now := monotonic()) >= grant.deadline:
            if grant.pid != os.getpid():
                return True  # a fork hears of no renewals
            self._manager.confirm(grant)
            if now >= grant.deadline:
                grant.lost = True
        return grant.lost

    def check(self) -> None:
        """Raise ``LeaseLost`` unless the lease is still held."""
        if self.lost or self._released:
            raise self._error()

    def release(self) -> None:
        """Free the tag, if this lease still has it. A failed write is retried in the background."""
        self._end(wait=True)

    def fence(self, connection_or_session: Any) -> None:
        """Let the caller's open transaction commit only if the lease is still held.

        Otherwise the transaction is rolled back and ``LeaseLost`` raised. Call it just before
        the commit: until then, the lease cannot be renewed.
        """
        grant = self._grant
        grant.release_alone = True
        held = not self._released and not self.lost
        overdue = monotonic() > grant.renewed_at + 2 * grant.ttl * RENEW_AFTER
        if held and overdue and grant.renew and grant.pid == os.getpid():
            self._manager.renew_now(grant)  # fences in quick succession leave renewals no gap
        if not held or not self._database.fence(connection_or_session, grant):
            connection_or_session.rollback()
            raise self._error()

    def _end(self, *, wait: bool) -> None:
        grant = self._grant
        if self._released or grant.pid != os.getpid():
            return
        lost = self.lost
        grant.on_lost = None
        if wait:
            lost |= not self._manager.release(grant)
        else:
            self._manager.release_soon(grant)
        self._released, grant.lost = True, lost

    def _error(self) -> LeaseLost:
        if self._released and not self._grant.lost:
            return LeaseLost(f"the lease on {self.tag!r} was already released")
        return LeaseLost(
            f"the lease on {self.tag!r} was lost: it was not renewed in time, "
            f"or was released by force"
        )
