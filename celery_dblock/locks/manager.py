"""Looks after grants, from acquisition to release: in this process, or through a keeper."""

import atexit
import logging
import os
import random
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar
from weakref import WeakKeyDictionary

from ..background import Background
from ..db import keys
from ..db.records import Grant, LockRequest
from ..db.store import PURGE_BATCH, Store
from ..errors import DBLockError, TableFull
from .releases import ReleaseQueue
from .renewal import Renewer
from .upsert import Outcome, Upserter

if TYPE_CHECKING:
    from ..db.connections import Connections

logger = logging.getLogger("celery_dblock")

P = ParamSpec("P")
T = TypeVar("T")

# The system's generator: users seed the shared one, and forks repeat it.
_dice = random.SystemRandom()


# For the worker's main process: {"started": number}, {"released": digests} or {"stopped": task id}.
Event = dict[str, Any]
# The rows of a reservation, with their tokens, and its owner.
Reservation = tuple[dict[str, int], str]
# The longest wait for the keeper's answer. A task under a time limit cannot afford the usual one.
patience: ContextVar[float] = ContextVar("patience", default=inf)


class LeaseManager(Protocol):
    def acquire(self, requests: Sequence[LockRequest]) -> list[Outcome]: ...

    def transfer(self, reservation: Reservation, request: LockRequest) -> Grant | None:
        """Take rows over from their owner. None if that owner no longer has them all."""

    def release(self, grant: Grant) -> bool:
        """Wait for the write. False if the row had passed on; a failure is retried, not raised."""

    def release_soon(self, grant: Grant) -> None: ...

    def forget(self, grant: Grant) -> None:
        """Stop renewing rows that were transferred."""

    def mark_soon(self, key: str, seconds: float) -> None: ...

    def relay(self, event: Event) -> None: ...

    def renew_now(self, grant: Grant) -> None: ...

    def confirm(self, grant: Grant) -> None:
        """Bring a grant that looks overdue up to date."""

    def call(
        self, statement: Callable[Concatenate[Store, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    def send(
        self, statement: Callable[Concatenate[Store, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Like ``call``, for a write whose failure time will mend."""


def notify_holder(grant: Grant, _again: bool) -> None:
    if grant.on_lost:
        grant.on_lost()


class LocalManager:
    def __init__(
        self,
        connections: "Connections",
        on_event: Callable[[Event], None],
        alarm: Callable[[Grant, bool], None] = notify_holder,
    ) -> None:
        self.store = Store(connections)
        self.renewer = Renewer(self.store, alarm)
        self.releases = ReleaseQueue(self.store, self._report_released)
        self._on_event = on_event
        self._upserter = Upserter(self.store, self.releases)
        self._sweeper = Background("sweep", self._sweep)
        self._rows_until_sweep = _dice.randrange(PURGE_BATCH // 2)
        self._swept_to: str | None = f"{_dice.getrandbits(32):08x}"
        _managers[self] = os.getpid()

    def acquire(self, requests: Sequence[LockRequest]) -> list[Outcome]:
        self._expect_ttls(requests)
        outcomes = self._upserter.acquire(requests)
        for outcome in outcomes:
            if isinstance(outcome, Grant):
                self._keep(outcome)
            elif isinstance(outcome, TableFull):
                self._count_rows(2 * PURGE_BATCH)  # nothing succeeds until a sweep makes room
        return outcomes

    def transfer(self, reservation: Reservation, request: LockRequest) -> Grant | None:
        self._expect_ttls([request])
        tokens, owner = reservation
        grant = request.grant({key: token + 1 for key, token in tokens.items()}, monotonic())
        is_ours = False
        try:
            is_ours = self.store.transfer(tokens, owner, request)
        finally:
            if not is_ours:  # some rows may have passed, or all with no reply
                grant.unused = True
                self.releases.add(grant)
        return self._keep(grant) if is_ours else None

    def release(self, grant: Grant) -> bool:
        self.forget(grant)
        try:
            return self.releases.write_now(grant)
        except BaseException as error:
            self.releases.add(grant)
            if isinstance(error, DBLockError):
                return True
            raise

    def release_soon(self, grant: Grant) -> None:
        self.releases.add(grant)
        self.forget(grant)

    def forget(self, grant: Grant) -> None:
        self.renewer.grants.pop(grant.owner, None)

    def mark_soon(self, key: str, seconds: float) -> None:
        self.releases.add_marker(key, seconds)
        self._count_rows(1)

    def relay(self, event: Event) -> None:
        self._on_event(event)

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

    def _expect_ttls(self, requests: Sequence[LockRequest]) -> None:
        for request in requests:
            if request.renew:  # even if it is refused: the tag's holder is likely to have this ttl
                self.store.connections.database.expect_ttl(request.ttl)

    def _keep(self, grant: Grant) -> Grant:
        grant.thread = threading.current_thread()
        if grant.renew:
            self.renewer.add(grant)
        self._count_rows(len(grant.tokens))
        return grant

    def _report_released(self, grants: Sequence[Grant]) -> None:
        if digests := [keys.subject(key) for g in grants if g.wakes for key in g.tokens]:
            self.relay({"released": digests})

    def _count_rows(self, count: int) -> None:
        self._rows_until_sweep -= count
        if self._rows_until_sweep < 0:
            self._sweeper.run_by(0)

    def _sweep(self) -> float:
        """Looks at two rows for each one written, so the table stays bounded without beat."""
        self._rows_until_sweep = max(self._rows_until_sweep, -PURGE_BATCH) + PURGE_BATCH // 2
        try:
            _, self._swept_to = self.store.purge_batch(self._swept_to or "")
        except DBLockError as error:
            logger.warning("Cannot purge old lock rows: %s", error)
        return 0 if self._rows_until_sweep < 0 else inf  # a slow batch falls behind the writes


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


def disconnect_all() -> None:
    """Release this process's leases and close its connections, before a database is dropped."""
    _release_at_exit()
    for manager in list(_managers):
        manager.store.connections.disconnect()
