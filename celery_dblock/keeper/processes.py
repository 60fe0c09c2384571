"""Ends a set of processes with all their descendants, and never a process that reuses a pid."""

import logging
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic, sleep

import psutil

from . import marks

logger = logging.getLogger("celery_dblock")

_STOP_WAIT = 0.01  # a process in vfork or in disk I/O may not stop at all
_FORK_WAIT = 1.0
_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_GONE = (psutil.Error, ProcessLookupError, FileNotFoundError)
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat
# The script of one of multiprocessing's helpers. Newer versions of Python import more first.
_HELPER = re.compile(r"(import [\w, ]+; ?)*from multiprocessing\.(forkserver|resource_tracker) ")


def end_marked(wanted: Collection[int], spare: Collection[int] = (), timeout: float = inf) -> bool:
    """Ends the processes that carry these marks, except this one and ``spare``.

    Returns whether all are gone. If not, some are slow to exit, or keep being replaced.
    """
    spare, give_up_at = {os.getpid(), *spare}, monotonic() + timeout
    # Only an empty search is proof: a process that is slow to stop may finish a fork first.
    while killed := _kill_trees(_marked(wanted, spare)):
        if not _wait(has_ended, killed, give_up_at) or monotonic() > give_up_at:
            return False
    return True


def end_tree(pid: int, timeout: float = inf) -> bool:
    """Ends a child that the caller has not yet waited for, and all that still descends from it."""
    try:
        return _wait(has_ended, _kill_trees([psutil.Process(pid)]), monotonic() + timeout)
    except psutil.NoSuchProcess:
        return True


def mark_tree(mark: int, pid: int) -> None:
    """Marks a child that is already running, and whatever it has started so far."""
    marks.put(mark, pid)
    with suppress(*_GONE):
        process = psutil.Process(pid)
        _mark_children(mark, process)  # at once, since a parent that exits hides its children
        _wait_out_fork(process)
        _mark_children(mark, process)


def _mark_children(mark: int, parent: psutil.Process) -> None:
    for child in _children(parent):
        if marks.read(child.pid) != mark:
            mark_tree(mark, child.pid)


def _wait_out_fork(process: psutil.Process) -> None:
    """A fork copies the limits as it begins, but lists the new process only as it ends.

    Any such fork is over once the process sleeps, has ended or has run its own code again.
    """
    user_clock = ~process.pid << 3 | 1  # as clock_getcpuclockid() builds it, for user time alone
    with suppress(OSError):
        before = time.clock_gettime(user_clock)
        _wait(
            lambda _: process.status() not in _BUSY or time.clock_gettime(user_clock) > before,
            [process],
            monotonic() + _FORK_WAIT,
        )


def has_ended(process: psutil.Process) -> bool:
    try:
        if not process.is_running():
            return True
        # A process whose first thread has ended looks like a zombie while the others run on.
        is_zombie = process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        return is_zombie and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def open_pidfd(pid: int) -> int | None:
    """A descriptor that names this very process, if it exists and the system has them."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):
            return os.pidfd_open(pid)
    return None


def _kill_trees(roots: Iterable[psutil.Process]) -> Collection[psutil.Process]:
    # All are stopped before any is killed. Otherwise a shell would go on to its next command, and
    # the end of a pipeline would take a cut-off input for a whole one.
    stopped: set[psutil.Process] = set()
    try:
        new = _stop(roots, stopped)
        while new:
            _wait(_has_stopped, new, monotonic() + _STOP_WAIT)  # or a fork may be under way
            new = _stop((child for parent in new for child in _children(parent)), stopped)
    finally:
        for process in stopped:
            _send(process, signal.SIGKILL)
    return stopped


def _stop(found: Iterable[psutil.Process], stopped: set[psutil.Process]) -> list[psutil.Process]:
    new = []
    for process in found:
        if process not in stopped and not has_ended(process) and _send(process, signal.SIGSTOP):
            stopped.add(process)
            new.append(process)
    return new


def _has_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return True


def _wait(
    is_done: Callable[[psutil.Process], bool], left: Iterable[psutil.Process], give_up_at: float
) -> bool:
    pause = 0.0005
    while (left := [p for p in left if not is_done(p)]) and monotonic() < give_up_at:
        sleep(pause)
        pause = min(2 * pause, 0.005)
    return not left


def _marked(wanted: Collection[int], spare: Collection[int]) -> Iterator[psutil.Process]:
    for pid in marks.find(wanted):
        with suppress(*_GONE):
            process = psutil.Process(pid)
            # The mark is read again now that the process is pinned down by its start time.
            if pid not in spare and marks.read(pid) in wanted and not _is_helper(process):
                yield process


def _is_helper(process: psutil.Process) -> bool:
    """multiprocessing's helpers serve all of a process's runs, and end by themselves after it."""
    with suppress(psutil.Error):
        if any(map(_HELPER.match, process.cmdline())):
            stat = Path(f"/proc/{process.pid}/stat").read_bytes()
            return not int(stat.rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
    return False


def _children(parent: psutil.Process) -> list[psutil.Process]:
    children = []
    for pid in _child_pids(parent):
        with suppress(*_GONE):
            child = psutil.Process(pid)
            if child.ppid() == parent.pid and parent.is_running():
                children.append(child)
    return children


def _child_pids(parent: psutil.Process) -> list[int]:
    with suppress(OSError):
        threads = Path(f"/proc/{parent.pid}/task").iterdir()
        return [int(pid) for thread in threads for pid in (thread / "children").read_text().split()]
    with suppress(psutil.Error):
        return [child.pid for child in parent.children()]  # this reads every process on the host
    return []


def _send(process: psutil.Process, number: int) -> bool:
    pidfd = open_pidfd(process.pid)
    try:
        if not process.is_running():  # this compares start times, so the pidfd is the right one
            return False
        if sys.platform == "linux" and pidfd is not None:
            signal.pidfd_send_signal(pidfd, number)
        else:
            process.send_signal(number)
        return True
    except (PermissionError, psutil.AccessDenied):
        logger.error("Cannot end subprocess %d: it runs as another user", process.pid)
        return False
    except _GONE:
        return False
    finally:
        if pidfd is not None:
            os.close(pidfd)
