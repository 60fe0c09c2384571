"""The keeper process. It reads its orders from stdin, and reports to the worker on stdout."""

import json
import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from contextlib import suppress
from math import inf
from time import monotonic, sleep
from typing import TextIO

from ..db.database import Database
from ..db.records import TIMEOUT
from .exits import ExitWatch
from .keeper import Keeper
from .server import PATIENCE, Server
from .supervisor import RETIRE, Orders

_IDLE_TICK = 0.05  # the longest that a new holder goes unwatched


class _Outbox(logging.Handler):
    """Writes to the worker from a thread, so that one which does not read holds up nothing."""

    def __init__(self, pipe: TextIO) -> None:
        super().__init__()
        self._pipe = pipe
        self._messages: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.send = self._messages.put
        threading.Thread(target=self._write, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self.send([record.levelno, self.format(record)])

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                print(json.dumps(self._messages.get()), file=self._pipe, flush=True)


def main() -> None:
    # A service manager signals every process at once, but tasks run on through a warm shutdown.
    for ignored in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(ignored, signal.SIG_IGN)
    threading.excepthook = _die
    # The user's connection code runs here too, and what it prints must not reach the pipe.
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        orders: Orders = pickle.load(sys.stdin.buffer)
        database = _database(orders)
    except Exception as error:
        problem = f"it cannot load dblock_engine_options: {type(error).__name__}: {error}"
        print(json.dumps([logging.CRITICAL, problem]), file=pipe, flush=True)
        os._exit(1)
    outbox = _Outbox(pipe)
    logging.getLogger("celery_dblock").addHandler(outbox)
    keeper = Keeper(database, orders.worker_pid, orders.address.owner_prefix, outbox.send)
    keeper.manager.renewer.long_holds.warn_after = orders.warn_after
    if orders.is_replacement:
        keeper.recover()
    server = Server(keeper, socket.socket(fileno=orders.listener_fd), orders.address.secret)
    outbox.send([logging.DEBUG, f"Lock keeper {os.getpid()} is ready"])
    _watch(keeper, server, orders.worker_pid)
    give_up_at = monotonic() + TIMEOUT
    while keeper.manager.releases and monotonic() < give_up_at:
        sleep(0.01)
    os._exit(0)  # no waiting for threads that hang on a database which is gone


def _database(orders: Orders) -> Database:
    database = Database(orders.url, orders.table, orders.create_table, orders.engine_options)
    database.expect_ttl(orders.ttl)
    if orders.is_replacement:  # a lock table that is missing by now was dropped
        database.presence[database.table].found(monotonic(), orders.ttl)
    return database


def _watch(keeper: Keeper, server: Server, worker_pid: int) -> None:
    """Returns once the worker has ended and none of its processes holds a lock."""
    gone: tuple[int, ...] = ()
    ended_at = inf
    exits = ExitWatch(sys.stdin.fileno())
    # A new keeper may not yet know of the locks, and subprocesses, that a dead worker has left.
    while monotonic() < ended_at + (TIMEOUT if keeper.is_recovering else 0) or keeper.grants:
        tick = PATIENCE if gone or monotonic() - server.last_stirred < 1 else _IDLE_TICK
        # The worker writes to stdin as it exits, and closes it when it restarts itself.
        told = exits.wait(tick)
        if (told and os.read(0, 1) != RETIRE) or os.getppid() != worker_pid:
            gone = (worker_pid,)
            exits.ignore_pipe()
        if told or gone:
            ended_at = min(ended_at, monotonic())
        server.relieve_if_held_up()
        holders = keeper.holder_pids()
        keeper.release_dead(exits.dead_among(holders) | holders.intersection(gone))


def _die(failure: threading.ExceptHookArgs) -> None:
    """A keeper with a dead thread is worse than none, which gets replaced."""
    threading.__excepthook__(failure)
    os._exit(1)


if __name__ == "__main__":
    main()
