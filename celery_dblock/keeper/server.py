"""The keeper's socket loop.

One thread reads all clients and runs their statements itself: that spares a thread switch, and
whatever arrives meanwhile shares the next commit. If it is held up, a new thread takes its place.
"""

import logging
import selectors
import socket
import threading
from contextlib import suppress
from itertools import repeat
from math import inf
from time import monotonic
from typing import Any

from ..errors import DBLockError, StoreUnavailable
from .keeper import Keeper
from .wire import Channel

logger = logging.getLogger("celery_dblock")

PATIENCE = 0.025
_MOST_UNAUTHENTICATED = 512
# These are handled in order, and ahead of this round's upsert.
_AT_ONCE = ("release_soon", "forget", "mark_soon", "adopt", "relay")

_Request = tuple[Channel | None, str, tuple[Any, ...]]


class Server:
    def __init__(self, keeper: Keeper, listener: socket.socket, secret: str) -> None:
        self.last_stirred = 0.0  # by a statement or a closed connection
        self._keeper = keeper
        self._listener = listener
        self._secret = secret
        self._unauthenticated: list[Channel] = []
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        listener.setblocking(False)
        self._succession = threading.Lock()
        self._appoint_reader()

    def relieve_if_held_up(self) -> None:
        with self._succession:
            if monotonic() - self._busy_since > PATIENCE:
                self._appoint_reader()

    def _appoint_reader(self) -> None:
        self._busy_since = inf
        self._reader = threading.Thread(target=self._serve, daemon=True)
        self._reader.start()

    def _serve(self) -> None:
        while True:
            requests = self._read()
            if not requests:
                continue
            self._busy_since = monotonic()
            self._answer(requests)
            with self._succession:
                if self._reader is not threading.current_thread():
                    return
                self._busy_since = inf

    def _read(self) -> list[_Request]:
        requests: list[_Request] = []
        # A new connection may hold a release that was sent before one of the requests just read.
        timeout = None
        while self._read_into(requests, timeout):
            timeout = 0
        return requests

    def _read_into(self, requests: list[_Request], timeout: float | None) -> bool:
        accepted = False
        for ready, _ in self._selector.select(timeout):
            channel: Channel | None = ready.data
            if channel is None:
                accepted = self._accept()
                continue
            try:
                messages = channel.receive()
            except OSError:
                self._close(channel)
                continue
            for name, args, wants_reply in messages:
                if name in _AT_ONCE:
                    getattr(self._keeper, name)(*args)
                else:
                    requests.append((channel if wants_reply else None, name, args))
        return accepted

    def _accept(self) -> bool:
        """Accepts all that are waiting, and says whether any was."""
        accepted = False
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                accepted = True
                sock.setblocking(True)
                channel = Channel(sock, self._secret)
                self._selector.register(sock, selectors.EVENT_READ, channel)
                # Connections that never show the secret must not use up the descriptors.
                self._unauthenticated = [c for c in self._unauthenticated if not c.trusted] + [
                    channel
                ]
                if len(self._unauthenticated) > _MOST_UNAUTHENTICATED:
                    self._close(self._unauthenticated.pop(0))
        return accepted

    def _close(self, channel: Channel) -> None:
        self.last_stirred = monotonic()
        with suppress(KeyError, ValueError):
            self._selector.unregister(channel.sock)
        channel.sock.close()

    def _answer(self, requests: list[_Request]) -> None:
        acquires: list[_Request] = []
        others: list[_Request] = []
        for request in requests:
            if request[1] in ("report", "reconcile"):  # these must not wait for the database
                self._run(*request)
            else:
                self.last_stirred = self._busy_since
                (acquires if request[1] == "acquire" else others).append(request)
        if acquires:
            together = [request for *_, (batch,) in acquires for request in batch]
            outcomes = _guarded(self._keeper.manager.acquire, together)
            each = iter(outcomes) if isinstance(outcomes, list) else repeat(outcomes)
            for channel, _, (batch,) in acquires:
                _reply(channel, [next(each) for _ in batch])
        for request in others:
            self._run(*request)

    def _run(self, channel: Channel | None, name: str, args: tuple[Any, ...]) -> None:
        _reply(channel, _guarded(getattr(self._keeper, name), *args))


def _guarded(action: Any, *args: Any) -> Any:
    try:
        return action(*args)
    except DBLockError as error:
        return error
    except Exception as error:
        logger.exception("The lock keeper failed a request")
        return StoreUnavailable(f"the lock keeper failed with {type(error).__name__}")


def _reply(channel: Channel | None, answer: object) -> None:
    if channel:
        with suppress(OSError):
            channel.send(answer)
