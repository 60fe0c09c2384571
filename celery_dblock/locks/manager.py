"""LeaseManager of grants, from take to release: in this process, or by a keeper on its behalf."""

import atexit
import logging
import os
import random
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar
from weakref import WeakKeyDictionary

from ..background import Background
from ..db.records import Grant, Holders, LockRequest
from ..db.store import PURGE_BATCH, Store
from ..errors import DBLockError
from .releases import ReleaseQueue
from .renewal import Renewer
from .upsert import Outcome, Taker

if TYPE_CHECKING:
    from ..db.connections import Connections

logger = logging.getLogger("celery_dblock")

P = ParamSpec("P")
T = TypeVar("T")

# The system's generator: users seed the shared one, and forks repeat it.
_dice = random.SystemRandom()


class LeaseManager(Protocol):
    def take(self, claim: LockRequest) -> Grant | Holders: ...

    def release(self, grant: Grant) -> bool:
        """Wait for the write. False if the row had passed on; a failure is retried, not raised."""

    def release_soon(self, grant: Grant) -> None: ...

    def renew_now(self, grant: Grant) -> None: ...

    def confirm(self, grant: Grant) -> None:
        """Bring a grant that looks overdue up to date."""

    def call(
        self, statement: Callable[Concatenate[Store, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    def send(
        self, statement: Callable[Concatenate[Store, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Like ``ask``, for a write whose failure time will mend."""


def notify_holder(grant: Grant, _again: bool) -> None:
    if grant.on_lost:
        grant.on_lost()


class LocalManager:
    def __init__(
        self, connections: "Connections", alarm: Callable[[Grant, bool], None] = notify_holder
    ) -> None:
        self.store = Store(connections)
        self.renewer = Renewer(self.store, alarm)
        self.releases = ReleaseQueue(self.store)
        self._taker = Taker(self.store, self.releases)
        self._sweeper = Background("sweep", self._sweep)
        self._takes_until_sweep = _dice.randrange(PURGE_BATCH // 2)
        self._swept_to: str | None = f"{_dice.getrandbits(32):08x}"
        _managers[self] = os.getpid()

    def take(self, claim: LockRequest) -> Grant | Holders:
        (outcome,) = self.take_all([claim])
        if isinstance(outcome, DBLockError):
            raise outcome
        if isinstance(outcome, Grant):
            outcome.thread = threading.current_thread()
        return outcome

    def take_all(self, claims: Sequence[LockRequest]) -> list[Outcome]:
        try:
            riders = self.releases.board(claims) if self.releases else []
        except DBLockError as error:
            return [error] * len(claims)
        outcomes = self._taker.take(claims, riders)
        for outcome in outcomes:
            if isinstance(outcome, Grant):
                if outcome.renew:
                    self.renewer.add(outcome)
                self._takes_until_sweep -= 1
        if self._takes_until_sweep < 0:
            self._sweeper.run_by(0)
        return outcomes

    def release(self, grant: Grant) -> bool:
        self.renewer.grants.pop(grant.owner, None)
        try:
            return self.store.release(grant)
        except BaseException as error:
            self.releases.add(grant)
            if isinstance(error, DBLockError):
                return True
            raise

    def release_soon(self, grant: Grant) -> None:
        self.releases.add(grant)
        self.renewer.grants.pop(grant.owner, None)

    def renew_now(self, grant: Grant) -> None:
        with suppress(DBLockError):
            self.renewer.renew([grant], wait=True)

    def confirm(self, grant: Grant) -> None:
        """The renewer writes to this very grant, so it is up to date."""

    def call(
        self, statement: Callable[Concatenate[Store, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return statement(self.store, *args, **kwargs)

    def send(
        self, statement: Callable[Concatenate[Store, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        with suppress(DBLockError):
            statement(self.store, *args, **kwargs)

    def _sweep(self) -> float:
        """Purges up to two rows for each take, so the table stays bounded without beat."""
        self._takes_until_sweep = max(self._takes_until_sweep, -PURGE_BATCH) + PURGE_BATCH // 2
        try:
            _, self._swept_to = self.store.purge_batch(self._swept_to or "")
        except DBLockError as error:
            logger.warning("Cannot purge old lock rows: %s", error)
        return 0 if self._takes_until_sweep < 0 else inf  # a slow batch falls behind the takes


_managers: WeakKeyDictionary[LocalManager, int] = WeakKeyDictionary()


@atexit.register
def _release_at_exit() -> None:
    for manager, pid in list(_managers.items()):
        if pid != os.getpid():
            continue
        for grant in list(manager.renewer.grants.values()):
            # A daemon thread is still at work under its lease, which must be left to lapse.
            if grant.thread and not (grant.thread.daemon and grant.thread.is_alive()):
                manager.release(grant)
        with suppress(DBLockError):
            manager.releases.write()
