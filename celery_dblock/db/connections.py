"""Runs single statements: pooled, bounded in time, and repeated once on a dead connection."""

import os
import re
import struct
import threading
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from contextvars import copy_context
from math import ceil
from time import monotonic
from typing import Any, NamedTuple

from sqlalchemy import Table

from ..background import thread_body
from ..errors import ConfigurationError, DBLockError, RowBlocked, StoreUnavailable, TableFull
from .database import Database
from .records import TIMEOUT
from .servers import Fault
from .watchdog import Watchdog

_ATTEMPTS = 8
_MAINTENANCE_CONNECTIONS = 2
_CONNECT_TIMEOUT = 2 * TIMEOUT  # to fetch a password or try a first host, and then to log in
# What a driver written in Python raises on a garbled reply. Not Exception, which would also catch
# what a signal handler raises, such as a time limit.
_GARBLED = (OSError, ValueError, LookupError, AttributeError, AssertionError, struct.error)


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
        self._callers = threading.Semaphore(1 if database.in_memory else size)
        self._maintenance = (
            self._callers if database.in_memory else threading.Semaphore(_MAINTENANCE_CONNECTIONS)
        )
        self._idle: list[Any] = []
        self._greeted = False
        self._pid = os.getpid()
        self._watchdog = Watchdog()

    def execute(
        self,
        sql: str,
        parameters: Sequence[Any] = (),
        *,
        maintenance: bool = False,
        table: Table | None = None,
        prepare: bool = False,
    ) -> Reply:
        """Every statement must be safe to repeat: a lost reply says nothing of its effect.

        ``table`` is the one that it reads or writes: by default, the lock table. ``prepare`` is
        for a frequent statement with few forms, whose planning would cost as much as its run.
        """
        table = self.database.table if table is None else table
        permits = self._maintenance if maintenance else self._callers
        if not permits.acquire(timeout=TIMEOUT):
            raise StoreUnavailable(f"{self.database.place}: every connection is busy")
        try:
            if "INSERT" in sql:
                self._require_settled(table)
            return self._execute(sql, parameters, table, prepare and self.database.can_prepare)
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

    def _require_settled(self, table: Table) -> None:
        presence = self.database.presence[table]
        if presence.is_dropped:  # an insert must not be what finds it back, and still empty
            self._execute(f"SELECT 1 FROM {self._quote(table)} WHERE 1 = 0", (), table)
        if presence.is_dropped or presence.until_insert():
            raise StoreUnavailable(
                f"{self.database.place}: the {table.fullname} table was dropped and is back; "
                f"it takes no new rows for {ceil(presence.until_insert())} s"
            )

    def _execute(
        self, sql: str, parameters: Sequence[Any], table: Table, prepare: bool = False
    ) -> Reply:
        database = self.database
        if database.dialect.placeholder != "%s":
            sql = sql.replace("%s", database.dialect.placeholder)
        repeated = False
        missing, to_create = table, None
        for _ in range(_ATTEMPTS):
            home, connection, sound = self._idle, None, database.in_memory
            try:
                with suppress(IndexError):
                    connection = home.pop()
                connection = connection or self._connect(home)
                if to_create is not None:
                    self._run(connection, database.ddl(to_create), ())
                    database.presence[to_create].created()
                    self._create_unseen_lock_table(connection, beside=to_create)
                    to_create = None
                began = monotonic()
                reply = Reply(*self._run(connection, sql, parameters, prepare), repeated)
                sound = True
                if not database.presence[table].is_present and self._names(sql, table):
                    database.presence[table].found(began, database.longest_ttl)
                return reply
            except DBLockError:
                raise
            except (*database.driver_errors, *_GARBLED) as error:
                cause: Exception = getattr(error, "orig", error)
                is_drivers = isinstance(error, database.driver_errors)
                fault = database.server.classify(cause) if is_drivers else Fault.UNREACHABLE
                if fault is Fault.NO_TABLE and not connection:
                    fault = Fault.PERMANENT  # some other table, which a listener wanted
                sound |= fault is not Fault.UNREACHABLE
                if fault is Fault.NO_TABLE:
                    missing = self._table_named_by(cause, table)
                    if not self._may_create(missing, began):
                        break
                    to_create = missing
                elif fault is Fault.PERMANENT and connection and to_create is not None:
                    database.presence[to_create].refused(cause)
                    fault = Fault.NO_TABLE
                    break
                elif fault is Fault.UNREACHABLE and connection and not repeated:
                    self.disconnect()  # after a failover, they all lead to the wrong server
                    repeated = True
                elif fault is not Fault.DEADLOCK:
                    break
            finally:
                if connection and sound and home is self._idle:
                    home.append(connection)
                elif connection:
                    self._close(connection)
        raise self._error(fault, cause, missing)

    def _connect(self, home: list[Any]) -> Any:
        """On a thread, since a password function, a creator or a green psycopg2 has no timeout."""
        future: futures.Future[Any] = futures.Future()

        def connect() -> None:
            try:
                future.set_result(self.database.connect(self._watchdog))
            except Exception as error:
                future.set_exception(error)

        def keep_for_next_call(_: object) -> None:
            if future.exception():
                return
            if home is self._idle and not home:
                home.append(future.result())
            else:
                self._close(future.result())

        body = thread_body(connect, may_spawn=True)
        try:
            threading.Thread(
                target=copy_context().run, args=[body], name="dblock-connect", daemon=True
            ).start()
        except RuntimeError:  # the interpreter is exiting, or out of threads
            connect()
        if not futures.wait([future], _CONNECT_TIMEOUT).done:
            future.add_done_callback(keep_for_next_call)
            raise StoreUnavailable(
                f"{self.database.place}: unavailable: connecting took over {_CONNECT_TIMEOUT} s"
            )
        connection = future.result()
        self._greeted = True
        return connection

    def _run(
        self, connection: Any, sql: str, parameters: Sequence[Any], prepare: bool = False
    ) -> tuple[list[Any], int, int]:
        try:
            if self.database.needs_watchdog:
                self._watchdog.watch(connection)
            cursor = connection.cursor()
            cursor.execute(sql, parameters, **{"prepare": True} if prepare else {})
            rows = cursor.fetchall() if cursor.description else []
            return rows, cursor.rowcount, getattr(cursor, "lastrowid", 0)
        finally:
            self._watchdog.forget(connection)

    def _close(self, connection: Any) -> None:
        with suppress(OSError, *self.database.driver_errors):
            connection.close()

    def _quote(self, table: Table) -> str:
        return self.database.engine.dialect.identifier_preparer.format_table(table)

    def _names(self, sql: str, table: Table) -> bool:
        name = re.escape(self._quote(table))
        return bool(re.search(rf"(FROM|INTO|UPDATE|JOIN) {name}(?!\w)", sql))

    def _table_named_by(self, error: Exception, default: Table) -> Table:
        """A statement may use both tables, and the absence of one says nothing of the other."""
        for table in (self.database.waiters_table, self.database.table):
            if re.search(rf"""[ ."']{re.escape(table.name)}(["']|$)""", str(error).split("\n")[0]):
                return table
        return default

    def _create_unseen_lock_table(self, connection: Any, beside: Table) -> None:
        """Reading waiters takes both tables, and the commands that read them create neither."""
        database = self.database
        presence = database.presence[database.table]
        if beside is not database.table and not presence.is_present and not presence.is_dropped:
            with suppress(*database.driver_errors):  # the first lock will report it
                self._run(connection, database.ddl(database.table), ())

    def _may_create(self, table: Table, began: float) -> bool:
        database, presence = self.database, self.database.presence[table]
        if not database.in_memory:  # where a fork starts with no tables, and no holders
            presence.missed(began)
        return database.create_table and not presence.until_create(database.longest_ttl)

    def _error(self, fault: Fault, cause: Exception, table: Table) -> DBLockError:
        database, explain = self.database, self.database.explain
        if fault is Fault.NO_TABLE:
            presence = database.presence[table]
            problem = f"the {table.fullname} table is missing; 'celery-dblock migrate' creates it"
            if presence.is_dropped and database.create_table and not presence.refusal:
                left = ceil(presence.until_create(database.longest_ttl))
                problem += f"; unless it is restored, it will be created again in {left} s"
                return StoreUnavailable(explain(problem, cause))
            return ConfigurationError(explain(problem, presence.refusal or cause))
        if fault is Fault.PERMANENT:
            return ConfigurationError(explain("refused", cause))
        if fault is Fault.BLOCKED:
            return RowBlocked(explain("an open transaction has locked the row", cause))
        if fault is Fault.FULL:
            return TableFull(explain("out of space", cause))
        return StoreUnavailable(explain("unavailable", cause))
