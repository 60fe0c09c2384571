"""Marks the processes that a body starts, and ends them if the body is stopped.

If the body's own process is killed, the keeper ends them instead.
"""

import functools
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from ..compat import running_task
from ..errors import LeaseLost
from ..keeper import marks, processes
from ..locks.lease import Hold

logger = logging.getLogger("celery_dblock")

# Their exceptions outside ``Exception`` are the ways in which a pool ends a task.
_STOPPERS = ("celery", "billiard", "celery_dblock", "gevent", "eventlet", "greenlet")
_THREAD_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
# Within this many seconds, pids cannot have come full circle.
_PID_CYCLE = 1.0
_MOST_PIDS_TO_TRY = 100  # about the cost of looking at all processes

_innermost: ContextVar["Subprocesses | None"] = ContextVar("subprocesses", default=None)
_forking = threading.local()
_tracking = False
_sole_runner: tuple[int, int] | None = None  # the pid and thread, where tasks run one at a time
_sole_runs: list["Subprocesses"] = []  # those that have marked this whole process, outermost first


def track_subprocesses() -> None:
    """Call as a worker or one of its pool processes starts."""
    global _tracking
    if marks.are_supported() and not _tracking:
        _tracking = True
        os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
        _mark_after_popen()
    elif sys.platform == "linux" and not _tracking:
        logger.warning(
            "A stopped task's subprocesses cannot be ended here: that needs a 64-bit system, "
            "its own /proc, and no hard limit on file locks (ulimit -Hx)"
        )


def run_one_at_a_time() -> None:
    """Declare that this thread runs all of its process's tasks, as on prefork and solo."""
    global _sole_runner
    if threading.current_thread() is threading.main_thread():
        _sole_runner = os.getpid(), threading.get_ident()


class Subprocesses:
    """Surrounds a body. ``stops`` says whether the loss of its lease stops it."""

    def __init__(self, hold: Hold, stops: bool) -> None:
        self.mark = marks.of_owner(hold.grant.owner)
        self.is_marking_each = False
        self.started_any = False
        self.interrupted = False
        self.older_threads: Collection[threading.Thread] = ()
        self.outer = _innermost.get()
        self._hold = hold
        self._stops = stops
        self._pid = os.getpid()

    def __enter__(self) -> None:
        if not _tracking:
            return
        # Older versions of Celery lose sight of a task while it calls itself.
        if _sole_runner == (self._pid, threading.get_ident()) and (_sole_runs or running_task()):
            _notice_interruptions(self._pid)
            self._began = monotonic(), marks.last_pid()
            self.older_threads = threading.enumerate()
            self.outer_mark = _mark_this_process(self.mark)
            _sole_runs.append(self)
        else:
            # Other tasks share this process, so a mark on it would reach their subprocesses.
            self.is_marking_each = True
            self.outer_mark = self.outer.mark if self.outer else marks.read(0) or marks.NONE
        _innermost.set(self)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if _innermost.get() is self and self._pid == os.getpid():  # a fork may unwind through here
            try:
                self._finish(error)
            except BaseException:  # a second signal, such as the hard limit after the soft one
                self._finish(error)
                raise
            finally:
                if self in _sole_runs:
                    _sole_runs.remove(self)
                self.is_marking_each = False
                _innermost.set(self.outer)

    def _finish(self, error: BaseException | None) -> None:
        if self.is_marking_each:
            if not self.started_any:
                return
        else:
            _mark_this_process(self.outer_mark)
        if self._was_stopped(error):
            processes.end_marked({self.mark})
        elif self.is_marking_each or self._may_have_left_any():
            # The keeper would end them if this process died before the release got through.
            for pid in marks.find({self.mark}):
                marks.put(self.outer_mark, pid)

    def _was_stopped(self, error: BaseException | None) -> bool:
        if self.interrupted or self._hold.grant.stopped or isinstance(error, SoftTimeLimitExceeded):
            return True
        if not isinstance(error, Exception | None) and _package_of(error) in _STOPPERS:
            return True
        if (self._stops or isinstance(error, LeaseLost)) and self._hold.lost:
            return True
        return self.outer is not None and self.outer._was_stopped(error)

    def _may_have_left_any(self) -> bool:
        """Spares a short run the look at every process on the host."""
        (began_at, first), last = self._began, marks.last_pid()
        if first is None or last is None or monotonic() - began_at > _PID_CYCLE:
            return True
        if not 0 <= last - first <= _MOST_PIDS_TO_TRY:
            return True
        if any(marks.read(pid) == self.mark for pid in range(first + 1, last + 1)):
            return True
        return last != first and last != marks.last_pid()  # one may have forked and gone meanwhile


def _package_of(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]


def _mark_this_process(mark: int) -> int:
    """multiprocessing's fork server starts processes on this one's behalf, so it is marked too."""
    module = sys.modules.get("multiprocessing.forkserver")
    if module and (pid := getattr(getattr(module, "_forkserver", None), "_forkserver_pid", None)):
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # is it still ours?
            marks.put(mark, pid)
    return marks.put(mark)


@functools.cache
def _notice_interruptions(_pid: int) -> None:
    """Notes when one of Celery's signal handlers raises, since a body may catch or convert that.

    A pool process sets its handlers after ``worker_process_init``, so this waits for its first run.
    """
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGQUIT, signal.SIGINT, signal.SIGHUP):
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, functools.partial(_handle, handler))


def _handle(handler: Callable[..., Any], *args: Any) -> None:
    try:
        handler(*args)
    except BaseException:
        run = _innermost.get()
        while run:
            run.interrupted = True
            run = run.outer
        raise


def _note_start() -> None:
    run = _innermost.get()
    while run:
        run.started_any = True
        run = run.outer


def _due_mark() -> int | None:
    """The mark for a process that this thread starts, if it is not the one that it inherits."""
    if (run := _innermost.get()) and run.is_marking_each:
        return run.mark
    thread = threading.current_thread()
    # A thread that is older than a run does other work, unless the run can use it through a pool.
    is_pooled = getattr(getattr(thread, "_target", None), "__module__", None) in _THREAD_POOLS
    if is_pooled or thread is threading.main_thread():
        return None
    return next((run.outer_mark for run in _sole_runs[:] if thread in run.older_threads), None)


def _before_fork() -> None:
    _note_start()
    _forking.mark = _due_mark()  # in the child, every thread looks like the main one


def _after_fork() -> None:
    if _forking.mark is not None:
        marks.put(_forking.mark)
    _sole_runs.clear()


def _mark_after_popen() -> None:
    """``Popen`` runs no fork hooks, and has no hook of its own that gives the new pid."""
    popen: Any = subprocess.Popen
    original = popen.__init__

    @functools.wraps(original)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (mark := _due_mark()) is not None and self.returncode is None:
            _note_start()
            processes.mark_tree(mark, self.pid)

    popen.__init__ = __init__
