"""Tells the keeper which holders have died: at once where there are pidfds, else by polling."""

import os
import selectors

import psutil

from .processes import has_ended, open_pidfd


class ExitWatch:
    """Waits for input on a pipe too. A pid stays watched until it exits, as holders come back."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe
        self._watched: set[int] = set()
        self._selector = selectors.DefaultSelector()
        self._selector.register(pipe, selectors.EVENT_READ)

    def ignore_pipe(self) -> None:
        if self._pipe in self._selector.get_map():
            self._selector.unregister(self._pipe)

    def wait(self, timeout: float) -> bool:
        """Returns early if a watched process exits, and says whether the pipe has input."""
        ready = [key for key, _ in self._selector.select(timeout)]
        exited = [key for key in ready if key.fd != self._pipe]
        for key in exited:
            self._selector.unregister(key.fd)
            self._watched.remove(key.data)
            os.close(key.fd)
        return len(ready) > len(exited)

    def dead_among(self, pids: set[int]) -> set[int]:
        """The living ones are watched from now on."""
        dead = set(filter(_is_dead, pids - self._watched))
        for pid in pids - self._watched - dead:
            if (pidfd := open_pidfd(pid)) is not None:
                self._selector.register(pidfd, selectors.EVENT_READ, pid)
                self._watched.add(pid)
        return dead


def _is_dead(pid: int) -> bool:
    try:
        return has_ended(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True
