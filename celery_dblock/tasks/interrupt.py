"""Raises ``LeaseLost`` inside a running body, by whatever means its pool allows."""

import _signal  # type: ignore[import-not-found]  # without the enums, which cost microseconds
import _thread
import ctypes
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any, TypeVar

from kombu.utils.compat import detect_environment

from ..db.records import STOP_GRACE
from ..keeper.wire import STOP_SIGNALS
from ..locks.lease import Hold

T = TypeVar("T")

_running: ContextVar[tuple["Interrupter", ...]] = ContextVar("interrupters", default=())
_c_handler: int | None = None  # the interpreter's, which calls _on_signal; None outside a worker


class Stopped(BaseException):
    """Ends a body whose lock somebody else has asked for. ``except Exception`` lets it pass."""


def install_signal_handler() -> None:
    global _c_handler
    if STOP_SIGNALS and threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            signal.signal(number, _on_signal)
        _c_handler = _get_c_handler(STOP_SIGNALS[0])


def _reclaim_signal() -> None:
    """Undoes what earlier code did to the first stop signal. Go's runtime needs the second."""
    if _c_handler:
        with suppress(ValueError):  # only the main thread handles signals
            _signal.signal(STOP_SIGNALS[0], _on_signal)
            _signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS[:1])


def _signal_main_thread(thread: int) -> bool:
    """Runs _on_signal there, whatever C code has done to it. False if Python code replaced it."""
    ours = [number for number in STOP_SIGNALS if signal.getsignal(number) is _on_signal]
    if not ours:
        return False
    _set_c_handler(ours[0], _c_handler)
    _thread.interrupt_main(signal.Signals(ours[0]))  # works even if the signal is blocked
    # Only a real signal ends a blocking call. A library's handler, run with ours, could restart it.
    for number in ours:
        if _get_c_handler(number) == _c_handler:
            signal.pthread_kill(thread, number)
    return True


def _get_c_handler(number: int) -> int | None:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
    handler: int | None = prototype(("PyOS_getsig", ctypes.pythonapi))(number)
    return handler


def _set_c_handler(number: int, handler: int | None) -> None:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    prototype(("PyOS_setsig", ctypes.pythonapi))(number, handler)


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
        _reclaim_signal()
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
        elif self._thread != threading.main_thread().ident or not _signal_main_thread(self._thread):
            with self._aiming:
                if self.is_due():
                    self._shot = True
                    _raise_in_thread(self._thread, ctypes.py_object(type(self.error())))

    def _throw(self) -> None:
        if self._greenlet is not None and self.is_due():
            self._greenlet.throw(self.error())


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
