"""Threads that exist only while they have work, so that an unused Locker costs nothing."""

import logging
import signal
import sys
import threading
from collections.abc import Callable
from math import inf
from time import monotonic, sleep

from .errors import DBLockError

logger = logging.getLogger("celery_dblock")

_IDLE_LIFE = 5.0
_RETRY_AFTER = 0.25

_this_thread = threading.local()


def thread_body(work: Callable[[], None], *, may_spawn: bool = False) -> Callable[[], None]:
    """``work``, for a new thread that leaves signals to the application's threads.

    A signal that landed on it would not end a task's blocking call, so a time limit would be lost.
    ``may_spawn`` is for work that calls the user's code, whose subprocesses would inherit the mask.
    """
    starter, apps_mask = threading.get_native_id(), getattr(_this_thread, "apps_mask", None)

    def run() -> None:
        # A green thread shares its starter's mask.
        if sys.platform != "win32" and threading.get_native_id() != starter:
            inherited = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            _this_thread.apps_mask = inherited if apps_mask is None else apps_mask
            if may_spawn:
                signal.pthread_sigmask(signal.SIG_SETMASK, _this_thread.apps_mask)
        work()

    return run


class Background:
    """Calls ``step``, which returns the monotonic time of its next call, or ``inf``."""

    def __init__(self, name: str, step: Callable[[], float], *, may_spawn: bool = False) -> None:
        self._name = f"dblock-{name}"
        self._may_spawn = may_spawn
        self._step = step
        self._due = inf
        self._running = False
        self._changed = threading.Condition()

    def run_by(self, due: float) -> None:
        if due >= self._due:
            return
        with self._changed:
            if not self._running:
                body = thread_body(self._run, may_spawn=self._may_spawn)
                threading.Thread(target=body, name=self._name, daemon=True).start()
                self._running = True
            self._changed.notify()
            self._due = min(self._due, due)

    def _run(self) -> None:
        while self._await_turn():
            try:
                due = self._step()
            except Exception:
                logger.exception("%s failed and will try again", self._name)
                due = monotonic() + 1
            with self._changed:
                self._due = min(self._due, due)

    def _await_turn(self) -> bool:
        with self._changed:
            while (delay := self._due - monotonic()) > 0:
                self._changed.wait(min(delay, _IDLE_LIFE))
                if delay == self._due == inf:
                    self._running = False
                    return False
            self._due = inf
            return True


class Jobs:
    """Writes that nobody waits for. One runs again if the database fails it, or it returns True."""

    def __init__(self, name: str) -> None:
        self._due: dict[Callable[[], bool | None], float] = {}
        self._runner = Background(name, self._run, may_spawn=True)

    def add(self, job: Callable[[], bool | None], delay: float = 0) -> None:
        self._due[job] = due = monotonic() + delay
        self._runner.run_by(due)

    def drain(self, timeout: float) -> None:
        give_up_at = monotonic() + timeout
        while self._due and monotonic() < give_up_at:
            sleep(0.01)

    def _run(self) -> float:
        for job, due in list(self._due.items()):
            if due <= monotonic():
                again = None
                try:
                    again = job()
                except DBLockError:
                    again = True
                finally:
                    if again:
                        self._due[job] = monotonic() + _RETRY_AFTER
                    else:
                        del self._due[job]
        return min(list(self._due.values()), default=inf)
