"""The lease manager of a process in a worker: it passes everything on to the keeper."""

import _socket
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic, sleep
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..background import Background
from ..db.records import STOP_GRACE, TIMEOUT, Grant, LockRequest
from ..db.store import Store
from ..errors import DBLockError, StoreUnavailable
from ..locks.manager import Event, Reservation, patience
from ..locks.upsert import Outcome
from .wire import Address, Channel

P = ParamSpec("P")
T = TypeVar("T")

_CALL_TIMEOUT = 8 * TIMEOUT  # the keeper gives up on the database well before this
_MOST_CALLS = 32
# The keeper may finish a request after its caller has left, so the watch outlasts the last call.
_WATCH_AFTER_USE = 2 * _CALL_TIMEOUT


class KeeperClient:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._wanted: dict[str, Grant | None] = {}  # None while its request is under way
        self._idle: list[Channel] = []
        self._calls = threading.Semaphore(_MOST_CALLS)
        self._notices: Channel | None = None
        self._noticing = threading.RLock()
        self._watch_channel: Channel | None = None
        self._used_at = 0.0
        self._watch = Background("watch", self._reconcile)

    def acquire(self, requests: Sequence[LockRequest]) -> list[Outcome]:
        try:
            return self._request(requests, "acquire", requests)
        except DBLockError as error:
            return [error] * len(requests)

    def transfer(self, reservation: Reservation, request: LockRequest) -> Grant | None:
        grant: Grant | None = self._request([request], "transfer", reservation, request)[0]
        return grant

    def release(self, grant: Grant) -> bool:
        self._forget(grant)
        try:
            return bool(self._call("release", grant))
        except StoreUnavailable:
            return True  # the next reconciliation releases it

    def release_soon(self, grant: Grant) -> None:
        self._forget(grant)
        self._notify("release_soon", grant)

    def forget(self, grant: Grant) -> None:
        self._forget(grant)
        self._notify("forget", grant)

    def mark_soon(self, key: str, seconds: float) -> None:
        self._notify("mark_soon", key, seconds)

    def renew_now(self, grant: Grant) -> None:
        with suppress(StoreUnavailable):
            self._call("renew_now", grant)

    def confirm(self, grant: Grant) -> None:
        """Safe in a signal handler: it shares no lock, and its socket is never monkey-patched."""
        with suppress(OSError):
            channel = Channel.connect(self._address, TIMEOUT, _socket.socket)
            try:
                _update(grant, channel.call(("report", ([grant.owner],), True)))
            finally:
                channel.sock.close()

    def call(
        self, statement: Callable[Concatenate[Store, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        answer: T = self._call("call", statement, args, kwargs)
        return answer

    def send(
        self, statement: Callable[Concatenate[Store, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self._notify("call", statement, args, kwargs)

    def relay(self, event: Event) -> None:
        self._notify("relay", event)

    def reconcile_now(self) -> None:
        self._watch.run_by(0)

    def _request(self, requests: Sequence[LockRequest], name: str, *args: object) -> list[Any]:
        """The keeper's answer to each request. The grants among them are watched from now on."""
        renewed = [request for request in requests if request.renew]
        interval = _watch_interval(min((request.ttl for request in renewed), default=inf))
        try:
            self._wanted.update({request.owner: None for request in renewed})
            if renewed:
                self._used_at = monotonic()
                self._watch.run_by(self._used_at + interval)
            outcomes: list[Any] = self._call(name, *args)
            for outcome in outcomes:
                if isinstance(outcome, Grant) and outcome.renew:
                    self._wanted[outcome.owner] = outcome
                    self._watch.run_by(monotonic() + interval)
            return outcomes
        finally:
            for request in renewed:
                if not self._wanted.get(request.owner):
                    self._wanted.pop(request.owner, None)

    def _forget(self, grant: Grant) -> None:
        with self._noticing:
            self._wanted.pop(grant.owner, None)
        self._used_at = monotonic()

    def _call(self, name: str, *args: object) -> Any:
        """Repeated on a broken connection, which is how a dead keeper's replacement gets it."""
        with self._calls:
            timeout = min(_CALL_TIMEOUT, patience.get())
            give_up_at = monotonic() + timeout
            while True:
                channel = None
                try:
                    with suppress(IndexError):
                        channel = self._idle.pop()
                    channel = channel or Channel.connect(self._address, timeout)
                    if channel.sock.gettimeout() != timeout:
                        channel.sock.settimeout(timeout)
                    answer = channel.call((name, args, True))
                    self._idle.append(channel)
                    break
                except BaseException as error:
                    if channel:
                        channel.sock.close()
                    if not isinstance(error, OSError):
                        raise
                    if not channel or monotonic() > give_up_at:
                        raise StoreUnavailable(
                            f"the database or the lock keeper is silent: {error}"
                        ) from None
                    sleep(0.001)
        if isinstance(answer, DBLockError):
            raise answer
        return answer

    def _notify(self, name: str, *args: object) -> None:
        """Send without waiting. If it is lost, the next reconciliation makes up for it."""
        with self._noticing:
            for _ in range(2):
                channel, self._notices = self._notices, None
                with suppress(OSError):
                    channel = channel or Channel.connect(self._address, TIMEOUT)
                    channel.send((name, args, False))
                    self._notices = channel
                    return

    def _reconcile(self) -> float:
        """Compare notes with the keeper, and give up the leases for which it does not vouch."""
        asked_at = monotonic()
        wanted = self._wanted.copy()
        grants = [grant for grant in wanted.values() if grant]
        shortest_ttl = min((grant.ttl for grant in grants), default=inf)
        interval = _watch_interval(shortest_ttl)
        timeout = max(0.5, min(shortest_ttl * STOP_GRACE / 4, TIMEOUT))
        answer = self._compare(set(wanted), asked_at, timeout)
        report, unknown = answer or ({}, set())
        if unknown:
            with self._noticing:  # so that no release overtakes its introduction
                known = [g for g in grants if g.owner in unknown and g.owner in self._wanted]
                self._notify("adopt", known)
        for grant in grants:
            _update(grant, report)
            # Judged by when we asked: this process may have been stalled since.
            if asked_at >= grant.deadline and grant.owner in self._wanted:
                grant.lost = True
            if (grant.lost or grant.stopped) and (on_lost := grant.on_lost):
                on_lost()
        if answer and not self._wanted and asked_at > self._used_at + _WATCH_AFTER_USE:
            return inf
        deadlines = (grant.deadline for grant in grants if not grant.lost)
        return min(monotonic() + interval, min(deadlines, default=inf))

    def _compare(self, owners: set[str], as_of: float, timeout: float) -> Any:
        for _ in range(2):
            channel, self._watch_channel = self._watch_channel, None
            try:
                channel = channel or Channel.connect(self._address, timeout)
                channel.sock.settimeout(timeout)
                answer = channel.call(("reconcile", (os.getpid(), owners, as_of), True))
            except OSError:
                if channel:
                    channel.sock.close()
                self._notices = None  # it would swallow one message before it showed the break
            else:
                self._watch_channel = channel
                return answer
        return None


def _watch_interval(ttl: float) -> float:
    return min(1.0, ttl * STOP_GRACE / 2)


def _update(grant: Grant, report: dict[str, tuple[float, bool, bool]]) -> None:
    renewed_at, lost, stopped = report.get(grant.owner, (0, False, False))
    grant.renewed_at = max(grant.renewed_at, renewed_at)
    if lost:
        grant.lost = True
    if stopped:
        grant.stopped = True
