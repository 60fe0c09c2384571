"""Cuts a connection whose statement is overdue, for drivers that have no read timeout."""

import _socket
import sys
from contextlib import suppress
from importlib import import_module
from time import monotonic
from typing import Any

from ..background import thread_body
from .records import TIMEOUT


class Watchdog:
    """Runs on a native thread: a driver that blocks in C holds up every greenlet."""

    def __init__(self) -> None:
        self._deadlines: dict[Any, tuple[float, int]] = {}  # with the socket's descriptor
        self._running = _unpatched("_thread", "allocate_lock")()
        self._start_thread = _unpatched("_thread", "start_new_thread")
        self._sleep = _unpatched("time", "sleep")

    def watch(self, connection: Any) -> None:
        # Asked now: mysqlclient does not answer during a statement. PyMySQL has no fileno().
        descriptor = getattr(connection, "_sock", connection).fileno()
        self._deadlines[connection] = monotonic() + TIMEOUT, descriptor
        if self._running.acquire(False):
            try:
                self._start_thread(thread_body(self._run), ())
            except RuntimeError:  # the interpreter is exiting, or out of threads
                self._running.release()

    def forget(self, connection: Any) -> None:
        self._deadlines.pop(connection, None)

    def _run(self) -> None:
        while True:
            # A later watch has a later deadline, so nothing needs to end this sleep early.
            first, _ = min(self._deadlines.copy().values(), default=(monotonic() + TIMEOUT, 0))
            self._sleep(max(0, first - monotonic()))
            for connection, (deadline, descriptor) in self._deadlines.copy().items():
                if deadline <= monotonic() and self._deadlines.pop(connection, None) is not None:
                    _cut(descriptor)
            self._running.release()
            if not self._deadlines or not self._running.acquire(False):
                return


def _cut(descriptor: int) -> None:
    with suppress(OSError):
        wire = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM, 0, _socket.dup(descriptor))
        try:
            wire.shutdown(_socket.SHUT_RDWR)
        finally:
            wire.close()


def _unpatched(module: str, name: str) -> Any:
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched(module):
        return gevent.get_original(module, name)
    if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.already_patched:
        return getattr(eventlet.original(module), name)
    return getattr(import_module(module), name)
