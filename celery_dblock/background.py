"""A thread that exists only while it has work, so that an unused Locker costs nothing."""

import logging
import threading
from collections.abc import Callable
from math import inf
from time import monotonic

logger = logging.getLogger("celery_dblock")

_IDLE_LIFE = 5.0


class Background:
    """Calls ``step``, which returns the monotonic time of its next call, or ``inf``."""

    def __init__(self, name: str, step: Callable[[], float]) -> None:
        self._name = f"dblock-{name}"
        self._step = step
        self._due = inf
        self._running = False
        self._changed = threading.Condition()

    def run_by(self, due: float) -> None:
        if due >= self._due:
            return
        with self._changed:
            if not self._running:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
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
