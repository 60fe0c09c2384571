"""Runs a command under a lock.

This process has a keeper, as a worker has. If it is killed, the keeper ends the command and its
descendants, and only then releases the lock.
"""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from ..db.records import STOP_GRACE, Lock, describe_refusal
from ..errors import ConfigurationError
from ..keeper import marks, processes
from ..keeper.client import KeeperClient
from ..keeper.supervisor import Supervisor
from ..locks.acquirer import Acquirer
from ..locks.lease import Hold
from ..locks.manager import LeaseManager
from ..tasks.settings import Settings
from .listing import printable

HELD = 75  # EX_TEMPFAIL
_NOT_EXECUTABLE, _NOT_FOUND, _SIGNALLED = 126, 127, 128  # as a shell has them
_POLL = 0.05


class _KeptAcquirer(Acquirer):
    def __init__(self, settings: Settings) -> None:
        place = settings.table, settings.create_table, settings.engine_options
        super().__init__(settings.url, *place)
        if os.name != "posix":
            raise ConfigurationError("'dblock run' needs a POSIX system")
        if self.database.in_memory:
            raise ConfigurationError("nobody else can see a lock in an in-memory database")
        self._keeper = Supervisor(
            *(self.database.engine.url, *place),
            on_relay=lambda _event: self._client.reconcile_now(),
            ttl=settings.ttl,
            warn_after=settings.warn_after,
        )
        self._client = KeeperClient(self._keeper.address)
        self.owner_prefix = self._keeper.address.owner_prefix

    def _new_manager(self) -> LeaseManager:
        return self._client


def run_locked(settings: Settings, tag: str, wait: float, command: Sequence[str]) -> int:
    """Returns the command's exit status."""
    acquirer = _KeptAcquirer(settings)
    request = acquirer.request(
        (Lock.on(tag),), settings.ttl, task_name="dblock run", stops_holder=True
    )
    hold = acquirer.acquire(request, wait)
    if not isinstance(hold, Hold):
        _fail(describe_refusal(hold), HELD)
    status = _Command(hold, command).finish()  # after an error, the keeper ends it and releases
    hold.release(wait=True)
    if hold.grant.stopped:
        _fail(f"the command was stopped to free {tag!r}", status or 1)
    if hold.lost:
        _fail(str(hold.error()), status or 1)
    return status


class _Command:
    def __init__(self, hold: Hold, words: Sequence[str]) -> None:
        self._hold = hold
        self._mark = marks.of_owner(hold.grant.owner)
        self._signals: list[int] = []  # still to be passed on
        self._is_interrupted = False
        self._endings = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
        for number in (*self._endings, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which it inherits
                signal.signal(number, self._on_signal)
        own_mark = marks.put(self._mark)  # inherited, so the command is never without it
        try:
            self._child = subprocess.Popen(words, close_fds=False)
        except OSError as error:
            status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
            _fail(f"cannot run {words[0]!r}: {error.strerror}", status)
        finally:
            marks.put(own_mark)

    def finish(self) -> int:
        child, hold = self._child, self._hold
        while not self._has_ended(_POLL):
            while self._signals:
                child.send_signal(self._signals.pop(0))
            if hold.lost or hold.grant.stopped:
                child.terminate()
                if not self._has_ended(hold.grant.ttl * STOP_GRACE):
                    processes.end_tree(child.pid)
        # A command that ends by itself may leave a daemon behind on purpose.
        if self._is_interrupted or child.returncode < 0 or hold.lost or hold.grant.stopped:
            processes.end_marked({self._mark})
        return child.returncode if child.returncode >= 0 else _SIGNALLED - child.returncode

    def _has_ended(self, timeout: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout)
        return self._child.returncode is not None

    def _on_signal(self, number: int, _frame: object) -> None:
        self._is_interrupted |= number in self._endings
        # A terminal sends these to the command too, for which a second one may mean "abort".
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()):
            self._signals.append(number)


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _fail(message: str, status: int) -> NoReturn:
    click.ClickException(printable(message)).show()
    raise SystemExit(status)
