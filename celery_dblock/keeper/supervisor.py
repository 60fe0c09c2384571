"""Runs in the worker's main process: starts the keeper, relays its log and replaces it."""

import atexit
import json
import logging
import os
import pickle
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic, sleep
from typing import IO, Any, NamedTuple, cast

from ..db.records import TIMEOUT
from ..errors import ConfigurationError
from ..values import DEFAULT_TTL
from .wire import HOST, Address

logger = logging.getLogger("celery_dblock")

RETIRE = b"."
_LAUNCHER = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "import runpy; runpy.run_module(sys.argv[1], run_name='__main__')"
)


class Orders(NamedTuple):
    """Sent through a pipe, since anybody can read a command line."""

    url: Any
    table: str
    create_table: bool
    engine_options: Mapping[str, Any]
    address: Address
    listener_fd: int
    worker_pid: int
    ttl: float
    is_replacement: bool = False
    warn_after: float | None = None


class Supervisor:
    def __init__(
        self,
        url: Any,
        table: str,
        create_table: bool,
        engine_options: Mapping[str, Any],
        on_relay: Callable[[Any], None],
        ttl: float = DEFAULT_TTL,
        warn_after: float | None = None,
    ) -> None:
        self._on_relay = on_relay
        try:
            pickle.dumps((url, engine_options))
        except Exception as error:
            raise ConfigurationError(
                f"dblock_engine_options go to the lock keeper's process, so they must be picklable "
                f"({error}); give TLS files by path, and functions from an importable module"
            ) from None
        # The worker owns the socket, so that calls wait in it while a keeper is being replaced.
        self._listener = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)
        self.address = Address(
            self._listener.getsockname()[1], secrets.token_hex(16), secrets.token_hex(6)
        )
        self._orders = Orders(
            *(url, table, create_table, engine_options),
            *(self.address, self._listener.fileno(), os.getpid(), ttl),
            warn_after=warn_after,
        )
        self._stopping = False
        # A pool child forked in mid-spawn would keep the keeper's end of the pipes open.
        self._spawning = threading.RLock()
        os.register_at_fork(
            before=self._spawning.acquire,
            after_in_parent=self._spawning.release,
            after_in_child=self._spawning.release,
        )
        self._spawn()
        level, message = json.loads(self._output.readline() or '[50, "see its error above"]')
        if level == logging.CRITICAL:
            self._listener.close()
            self._process.communicate()
            raise ConfigurationError(f"the lock keeper's process did not start: {message}")
        self._orders = self._orders._replace(is_replacement=True)
        atexit.register(self.stop)
        threading.Thread(target=self._supervise, name="dblock-supervisor", daemon=True).start()

    def retire(self) -> None:
        """The keeper ends once it has no lease left to keep."""
        self._stopping = True
        self._send(RETIRE)
        self._listener.close()

    def _spawn(self) -> None:
        # The project's folder goes last, where a file such as email.py shadows nothing.
        # Celery has it on the path only while it imports the app.
        path = [str(entry) for entry in sys.path if os.path.abspath(entry) != os.getcwd()]
        path.append(os.getcwd())
        with self._spawning:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _LAUNCHER, "celery_dblock.keeper", *path],
                env={**os.environ, "OTEL_SDK_DISABLED": "true"},  # or each renewal is a trace
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[self._listener.fileno()],
                start_new_session=True,  # it must outlive a kill of the worker's process group
            )
            self._output = cast(IO[bytes], self._process.stdout)
            self._send(pickle.dumps(self._orders))

    def _send(self, data: bytes) -> None:
        orders = cast(IO[bytes], self._process.stdin)
        with suppress(OSError, ValueError):
            orders.write(data)
            orders.flush()

    def _supervise(self) -> None:
        while True:
            started_at = monotonic()
            for line in self._output:
                self._hear(line)
            with suppress(OSError), self._process:
                pass  # closes its pipes and collects it
            if self._stopping:
                return
            logger.error("The lock keeper died (status %s); replacing it", self._process.returncode)
            sleep(max(0, started_at + 0.2 - monotonic()))
            while True:
                try:
                    self._spawn()
                    break
                except OSError as error:
                    logger.error("Cannot start a lock keeper: %s", error)
                    sleep(1)

    def _hear(self, line: bytes) -> None:
        try:
            message = json.loads(line)
            if isinstance(message, dict):
                self._on_relay(message)
            else:
                logger.log(message[0], "%s", message[1])
        except Exception:
            logger.exception("Cannot handle the lock keeper's message %r", line)

    def stop(self) -> None:
        """Wait for the last releases: in a container, the keeper dies with the worker."""
        if os.getpid() == self._orders.worker_pid:
            self._stopping = True
            self._send(b"\n")
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(TIMEOUT + 1)
