"""Raises ``LeaseLost`` inside a running body, by whatever means its pool allows."""

import ctypes
import signal
import threading
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any, TypeVar

from kombu.utils.compat import detect_environment

from ..db.records import STOP_GRACE
from ..keeper.wire import STOP_SIGNAL
from ..locks.lease import Hold

T = TypeVar("T")

_running: ContextVar[tuple["Interrupter", ...]] = ContextVar("interrupters", default=())


class Stopped(BaseException):
    """Ends a body whose lock somebody else has asked for. ``except Exception`` lets it pass."""


def install_signal_handler() -> None:
    if STOP_SIGNAL and threading.current_thread() is threading.main_thread():
        signal.signal(STOP_SIGNAL, _on_signal)


def _on_signal(_number: int, _frame: object) -> None:
    """Reaches a body that blocks in a system call or never yields."""
    for interrupter in _running.get():
        if interrupter.is_running:
            hold = interrupter.hold
            if not hold.grant.lost:
                hold.manager.confirm(hold.grant)
            if interrupter.is_due():
                raise interrupter.error()


class Interrupter:
    def __init__(self, hold: Hold) -> None:
        self.hold = hold
        self.is_running = False
        self._thread = threading.get_ident()
        self._greenlet = None if detect_environment() == "default" else _current_greenlet()
        self._not_before = 0.0
        self._aiming = threading.Lock()
        self._shot = False

    def run(self, body: Callable[[], T]) -> T:
        outer = _running.set((*_running.get(), self))
        try:
            self.hold.grant.on_lost = self._interrupt
            self.is_running = True
            if self.hold.lost:
                raise self.error()
            return body()
        finally:
            self.is_running = False
            with self._aiming:
                if self._shot:
                    _raise_in_thread(self._thread, None)  # it must not land in Celery's code
            _running.reset(outer)

    def error(self) -> BaseException:
        return Stopped() if self.hold.grant.stopped else self.hold.error()

    def is_due(self) -> bool:
        """True once per grace, so that a body which is cleaning up is left to it."""
        hold = self.hold
        if not self.is_running or hold.released or not (hold.grant.lost or hold.grant.stopped):
            return False
        if monotonic() < self._not_before:
            return False
        self._not_before = monotonic() + hold.grant.ttl * STOP_GRACE
        return True

    def _interrupt(self) -> None:
        if self._greenlet is not None:
            _call_in_hub(self._throw)
        elif self._thread == threading.main_thread().ident and _handler_is_installed():
            signal.pthread_kill(self._thread, STOP_SIGNAL)
        else:
            with self._aiming:
                if self.is_due():
                    self._shot = True
                    _raise_in_thread(self._thread, ctypes.py_object(type(self.error())))

    def _throw(self) -> None:
        if self._greenlet is not None and self.is_due():
            self._greenlet.throw(self.error())


def _handler_is_installed() -> bool:
    return bool(STOP_SIGNAL) and signal.getsignal(STOP_SIGNAL) is _on_signal


def _raise_in_thread(thread: int, error_type: object) -> None:
    """Takes effect at the thread's next line of Python. None withdraws it."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error_type)


def _current_greenlet() -> Any:
    from greenlet import getcurrent

    return getcurrent()


def _call_in_hub(callback: Callable[[], None]) -> None:
    if detect_environment() == "gevent":
        from gevent import get_hub

        get_hub().loop.run_callback(callback)
    else:
        from eventlet.hubs import get_hub

        get_hub().schedule_call_global(0, callback)
