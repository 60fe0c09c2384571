"""Runs single statements: pooled, bounded in time, and repeated once on a dead connection."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from sqlalchemy import QueuePool
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from .background import Background
from .database import Database
from .dialects import Fault
from .errors import ConfigurationError, DBLockError, RowBlocked, StoreUnavailable
from .records import TIMEOUT

_ATTEMPTS = 8


class Reply(NamedTuple):
    rows: list[Any]
    matched: int
    insert_id: int
    repeated: bool  # an earlier attempt may have taken effect


class Connections:
    """Renewals and queued releases have two connections that no caller can use up."""

    def __init__(self, database: Database, size: int) -> None:
        self.database = database
        self._driver_errors = (database.engine.dialect.loaded_dbapi.Error, DBAPIError)
        self._callers = self._pool(1 if database.in_memory else size)
        self._upkeep = self._callers if database.in_memory else self._pool(2)
        self._greeted = False
        self._generation = 0
        self._pid = os.getpid()
        self._deadlines: dict[Any, float] = {}
        self._watchdog = Background("watchdog", self._cut_overdue)

    def execute(self, sql: str, parameters: Sequence[Any] = (), *, upkeep: bool = False) -> Reply:
        """Every statement must be safe to repeat: a lost reply says nothing of its effect."""
        dialect = self.database.dialect
        if dialect.placeholder != "%s":
            sql = sql.replace("%s", dialect.placeholder)
        pool = self._upkeep if upkeep else self._callers
        repeated = create = False
        for _ in range(_ATTEMPTS):
            pooled = None
            try:
                pooled = self._check_out(pool)
                if create:
                    self._run(pooled, self.database.ddl(), ())
                return Reply(*self._run(pooled, sql, parameters), repeated)
            except PoolTimeout:
                raise StoreUnavailable(f"{self.database.place}: every connection is busy") from None
            except self._driver_errors as error:
                cause: Exception = getattr(error, "orig", error)
                fault = dialect.classify(cause)
                create = fault is Fault.NO_TABLE and self.database.create_table
                if fault is Fault.UNREACHABLE and pooled:
                    pooled.invalidate()
                    self.reconnect()
                    if not repeated:
                        repeated = True
                        continue
                if not create and fault is not Fault.DEADLOCK:
                    break
            except BaseException:
                if pooled and not self.database.in_memory:
                    pooled.invalidate()  # its reply may still be on the way
                raise
            finally:
                if pooled and pooled.is_valid:
                    pooled.close()
        raise self._error(fault, cause)

    def greet(self) -> None:
        """Make sure that the dialect knows which server it speaks to."""
        if not self._greeted:
            self.execute("SELECT 1")

    def reconnect(self) -> None:
        """Distrust the open connections: after a failover they lead to the wrong server."""
        if not self.database.in_memory:
            self._generation += 1

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._callers.dispose()
            self._upkeep.dispose()

    def _check_out(self, pool: QueuePool) -> Any:
        while True:
            pooled = pool.connect()
            if pooled.info.setdefault("generation", self._generation) == self._generation:
                self._greeted = True
                return pooled
            pooled.invalidate()

    def _pool(self, size: int) -> QueuePool:
        return QueuePool(
            self.database.connect,
            pool_size=size,
            max_overflow=0,
            timeout=TIMEOUT,
            use_lifo=True,
            reset_on_return=None,
        )

    def _run(self, pooled: Any, sql: str, parameters: Sequence[Any]) -> tuple[list[Any], int, int]:
        connection = pooled.dbapi_connection
        if self.database.dialect.needs_watchdog:
            self._deadlines[connection] = deadline = monotonic() + TIMEOUT
            self._watchdog.run_by(deadline)
        try:
            cursor = connection.cursor()
            cursor.execute(sql, parameters)
            rows = cursor.fetchall() if cursor.description else []
            return rows, cursor.rowcount, getattr(cursor, "lastrowid", 0)
        finally:
            self._deadlines.pop(connection, None)

    def _cut_overdue(self) -> float:
        for connection, deadline in list(self._deadlines.items()):
            if deadline <= monotonic() and self._deadlines.pop(connection, 0):
                with (
                    suppress(OSError, *self._driver_errors),
                    socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as wire,
                ):
                    wire.shutdown(socket.SHUT_RDWR)
        return min(list(self._deadlines.values()), default=inf)

    def _error(self, fault: Fault, cause: Exception) -> DBLockError:
        explain = self.database.explain
        if fault is Fault.NO_TABLE:
            problem = "the lock table is missing; 'celery-dblock schema' prints its DDL"
            return ConfigurationError(explain(problem, cause))
        if fault is Fault.PERMANENT:
            return ConfigurationError(explain("refused", cause))
        if fault is Fault.BLOCKED:
            return RowBlocked(explain("an open transaction has locked the row", cause))
        return StoreUnavailable(explain("unavailable", cause))
