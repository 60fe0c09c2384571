"""Runs single statements: pooled, bounded in time, and repeated once on a dead connection."""

import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from sqlalchemy import Table
from sqlalchemy.exc import DBAPIError

from ..background import Background
from ..errors import ConfigurationError, DBLockError, RowBlocked, StoreUnavailable
from .database import Database
from .records import TIMEOUT
from .servers import Fault

_ATTEMPTS = 8
_MAINTENANCE_CONNECTIONS = 2


class Reply(NamedTuple):
    rows: list[Any]
    matched: int
    insert_id: int
    repeated: bool  # an earlier attempt may have taken effect


class Connections:
    """Renewals and queued releases have two connections that no caller can use up.

    The pool is a plain list: SQLAlchemy's is slower, and cannot be emptied while in use.
    """

    def __init__(self, database: Database, size: int) -> None:
        self.database = database
        self._driver_errors = (database.engine.dialect.loaded_dbapi.Error, DBAPIError)
        self._callers = threading.Semaphore(1 if database.in_memory else size)
        self._maintenance = (
            self._callers if database.in_memory else threading.Semaphore(_MAINTENANCE_CONNECTIONS)
        )
        self._idle: list[Any] = []
        self._greeted = False
        self._pid = os.getpid()
        self._deadlines: dict[Any, float] = {}
        self._watchdog = Background("watchdog", self._cut_overdue)

    def execute(
        self,
        sql: str,
        parameters: Sequence[Any] = (),
        *,
        maintenance: bool = False,
        table: Table | None = None,
    ) -> Reply:
        """Every statement must be safe to repeat: a lost reply says nothing of its effect.

        ``table`` is the one to create if it is missing: by default, the lock table.
        """
        permits = self._maintenance if maintenance else self._callers
        if not permits.acquire(timeout=TIMEOUT):
            raise StoreUnavailable(f"{self.database.place}: every connection is busy")
        try:
            return self._execute(sql, parameters, self.database.table if table is None else table)
        finally:
            permits.release()

    def greet(self) -> None:
        """Make sure that the dialect knows which server it speaks to."""
        if not self._greeted:
            self.execute("SELECT 1")

    def disconnect(self) -> None:
        """Close the idle connections, and the busy ones as they finish."""
        if os.getpid() == self._pid and not self.database.in_memory:
            stale, self._idle = self._idle, []
            with suppress(IndexError):
                while True:
                    self._close(stale.pop())

    def _execute(self, sql: str, parameters: Sequence[Any], table: Table) -> Reply:
        dialect = self.database.dialect
        if dialect.placeholder != "%s":
            sql = sql.replace("%s", dialect.placeholder)
        repeated = create = False
        for _ in range(_ATTEMPTS):
            home, connection, sound = self._idle, None, self.database.in_memory
            try:
                try:
                    connection = home.pop()
                except IndexError:
                    connection = self.database.connect()
                    self._greeted = True
                if create:
                    self._run(connection, self.database.ddl(table), ())
                reply = Reply(*self._run(connection, sql, parameters), repeated)
                sound = True
                return reply
            except self._driver_errors as error:
                cause: Exception = getattr(error, "orig", error)
                fault = self.database.server.classify(cause)
                sound |= fault is not Fault.UNREACHABLE
                create = fault is Fault.NO_TABLE and self.database.create_table
                if fault is Fault.UNREACHABLE and connection and not repeated:
                    self.disconnect()  # after a failover, they all lead to the wrong server
                    repeated = True
                elif not create and fault is not Fault.DEADLOCK:
                    break
            finally:
                if connection and sound and home is self._idle:
                    home.append(connection)
                elif connection:
                    self._close(connection)
        raise self._error(fault, cause, table)

    def _run(
        self, connection: Any, sql: str, parameters: Sequence[Any]
    ) -> tuple[list[Any], int, int]:
        if self.database.server.needs_watchdog:
            self._deadlines[connection] = deadline = monotonic() + TIMEOUT
            self._watchdog.run_by(deadline)
        try:
            cursor = connection.cursor()
            cursor.execute(sql, parameters)
            rows = cursor.fetchall() if cursor.description else []
            return rows, cursor.rowcount, getattr(cursor, "lastrowid", 0)
        finally:
            self._deadlines.pop(connection, None)

    def _close(self, connection: Any) -> None:
        with suppress(OSError, *self._driver_errors):
            connection.close()

    def _cut_overdue(self) -> float:
        for connection, deadline in list(self._deadlines.items()):
            if deadline <= monotonic() and self._deadlines.pop(connection, 0):
                with (
                    suppress(OSError, *self._driver_errors),
                    socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as wire,
                ):
                    wire.shutdown(socket.SHUT_RDWR)
        return min(list(self._deadlines.values()), default=inf)

    def _error(self, fault: Fault, cause: Exception, table: Table) -> DBLockError:
        explain = self.database.explain
        if fault is Fault.NO_TABLE:
            problem = f"the {table.fullname} table is missing; 'celery-dblock migrate' creates it"
            return ConfigurationError(explain(problem, cause))
        if fault is Fault.PERMANENT:
            return ConfigurationError(explain("refused", cause))
        if fault is Fault.BLOCKED:
            return RowBlocked(explain("an open transaction has locked the row", cause))
        return StoreUnavailable(explain("unavailable", cause))
