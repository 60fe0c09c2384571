"""The mark by which a run's processes are found, on Linux.

A mark is a huge soft value for a resource limit that has no effect. The kernel copies it to every
new process, and keeps it through ``exec``, ``setsid``, a cleared environment and a parent's death.
It is computed from the lock's owner, so any keeper that knows the row knows the mark.
"""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path

if sys.platform == "linux":
    from resource import prlimit

NONE = -1  # RLIM_INFINITY
_LOWEST = 1 << 62
# RLIMIT_LOCKS has not been enforced since Linux 2.4. RLIMIT_RTTIME would be, after 146,000 years.
_HARMLESS_LIMITS = (10, 15)


def of_owner(owner: str) -> int:
    return _LOWEST | int.from_bytes(blake2b(owner.encode(), digest_size=8).digest(), "big") >> 2


@cache
def _limit() -> int:
    """The resource limit that carries marks, or 0 if none can."""
    if sys.platform == "linux" and sys.maxsize > _LOWEST:
        with suppress(OSError):
            if os.readlink("/proc/self") == str(os.getpid()):  # else its pids are not ours
                return next((n for n in _HARMLESS_LIMITS if prlimit(0, n)[1] == NONE), 0)
    return 0


def are_supported() -> bool:
    return bool(_limit())


def put(mark: int, pid: int = 0) -> int:
    """Marks a process, by default this one, and returns the mark that it had."""
    try:
        return prlimit(pid, _limit(), (mark, NONE))[0] if _limit() else NONE
    except (OSError, ValueError):  # it has ended, changed its user or lowered its hard limit
        return NONE


def read(pid: int) -> int | None:
    """None if the process is gone."""
    try:
        try:
            return prlimit(pid, _limit())[0]
        except PermissionError:
            os.kill(pid, 0)  # most are other users' processes, which are not worth the slow way
            soft = Path(f"/proc/{pid}/limits").read_text().splitlines()[1 + _limit()][26:46].strip()
            return int(soft) if soft.isdigit() else NONE
    except PermissionError:
        return NONE
    except (ProcessLookupError, FileNotFoundError, IndexError):
        return None


def find(marks: Collection[int]) -> Iterator[int]:
    """The pids that carry one of the marks. The caller must stop or re-mark each as it comes."""
    seen: set[str] = set()
    look_again = are_supported()
    while look_again:
        look_again = False
        for name in os.listdir("/proc"):
            if name.isdigit() and name not in seen:
                seen.add(name)
                mark = read(int(name))
                if mark in marks:
                    yield int(name)
                # A process that is marked, or gone, may have forked since the listing.
                look_again |= mark is None or mark in marks


def last_pid() -> int | None:
    """The pid that the kernel gave out last, if it tells. It changes when anything starts."""
    try:
        return int(os.pread(_last_pid_file(), 128, 0).split()[-1])
    except (OSError, ValueError, IndexError):
        return None


@cache
def _last_pid_file() -> int:
    """Kept open, since every run reads it twice. Some containers make ``loadavg`` up."""
    try:
        return os.open("/proc/sys/kernel/ns_last_pid", os.O_RDONLY)
    except OSError:
        return os.open("/proc/loadavg", os.O_RDONLY)
