"""A process that we started, with everything that it starts."""

import os
import random
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

ROOT = Path(__file__).parents[2]
_PORTS = range(10_000, 30_000)
_reservations = []


def free_port():
    """From below the ephemeral range, so that no client can get it while its server restarts.

    A lock on a file keeps it from other test runs until this one ends.
    """
    folder = Path(tempfile.gettempdir(), f"celery-dblock-ports-{os.getuid()}")
    folder.mkdir(exist_ok=True)
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        reservation = FileLock(folder / str(port), thread_local=False)
        with socket.socket() as probe, suppress(OSError):
            reservation.acquire(blocking=False)
            probe.bind(("127.0.0.1", port))
            _reservations.append(reservation)
            return port
    raise RuntimeError("no port is free")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    def __init__(self, command, log, env=None, **options):
        self.log = Path(log)
        with self.log.open("ab") as output:
            self._popen = subprocess.Popen(
                [str(word) for word in command],
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        self.pid = self._popen.pid
        self._family = {psutil.Process(self.pid)}

    def logs(self):
        return self.log.read_text(errors="replace")

    def exit_code(self):
        return self._popen.poll()

    def family(self):
        """It and its living descendants, orphans included if they were seen before."""
        for member in list(self._family):
            with suppress(psutil.NoSuchProcess):
                self._family.update(member.children(recursive=True))
        self._family = set(filter(is_alive, self._family))
        return sorted(self._family, key=lambda member: member.pid != self.pid)

    def signal_main(self, number):
        self.family()
        self._popen.send_signal(number)

    def signal_all(self, number):
        for member in self.family():
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def destroy(self):
        """As if its host had vanished: nothing gets to clean up, or to start a replacement."""
        while self.family():
            self.signal_all(signal.SIGSTOP)
            self.signal_all(signal.SIGKILL)
        self._popen.wait()
