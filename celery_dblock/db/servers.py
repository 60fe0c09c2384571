"""How each kind of server is connected to, and what its settings and errors mean."""

import re
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar

from .records import TIMEOUT


class Fault(Enum):
    UNREACHABLE = auto()
    DEADLOCK = auto()
    BLOCKED = auto()
    NO_TABLE = auto()
    FULL = auto()
    PERMANENT = auto()


class Server(ABC):
    connect_args: ClassVar[dict[str, Any]]
    session_setup: ClassVar[tuple[str, ...]] = ()
    is_remote = True
    needs_watchdog = False
    # (query, values that are safe, what any other value means)
    unsafe_settings: ClassVar[tuple[tuple[str, tuple[str, ...], str], ...]]

    @abstractmethod
    def in_transaction(self, connection: Any) -> bool: ...

    @abstractmethod
    def classify(self, error: Exception) -> Fault: ...


class MySQL(Server):
    connect_args: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("connect_timeout", "read_timeout", "write_timeout"), TIMEOUT
    )
    session_setup = (
        # A known sql_mode, because a take relies on assignments running from left to right.
        "SET SESSION sql_mode = 'STRICT_ALL_TABLES', innodb_lock_wait_timeout = 1, "
        "lock_wait_timeout = 2",
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",  # takes no gap locks
    )
    _variable = "SHOW GLOBAL VARIABLES LIKE '{}'".format
    unsafe_settings = (
        (_variable("read_only"), ("OFF",), "read_only is {}: this server takes no locks"),
        (
            _variable("innodb_read_only"),
            ("OFF",),
            "innodb_read_only is {}: this server takes no locks",
        ),
        (
            "SELECT VERSION() FROM DUAL WHERE INSTR(VERSION(), 'TiDB')",
            (),
            "the server is {}: TiDB ignores shared locks, so fence() does not hold",
        ),
        (
            _variable("innodb_flush_log_at_trx_commit"),
            ("1", "3"),
            "innodb_flush_log_at_trx_commit is {}: a crash can forget a held lock",
        ),
        (
            "SELECT IF(@@log_bin, @@sync_binlog, 1)",
            ("1",),
            "sync_binlog is {}: a crash can forget a held lock",
        ),
        (_variable("wsrep_on"), ("OFF",), "wsrep_on is {}: multi-primary; use one node only"),
        (
            _variable("group_replication_single_primary_mode"),
            ("ON",),
            "group_replication_single_primary_mode is {}: multi-primary; use one node only",
        ),
    )
    _faults: ClassVar[dict[int, Fault]] = {
        1021: Fault.FULL,
        1114: Fault.FULL,
        1146: Fault.NO_TABLE,
        1205: Fault.BLOCKED,
        1213: Fault.DEADLOCK,
        **dict.fromkeys(
            # Rights and logins; unknown database or column; syntax; size; binlog format; TLS;
            # character set.
            (
                *(1044, 1045, 1130, 1142, 1143, 1251, 1698, 1820, 1862, 2059, 3118, 4151),
                *(1046, 1049, 1054, 1064, 1364, 1406, 1665, 3159, 1115, 1273, 2019),
            ),
            Fault.PERMANENT,
        ),
    }

    def in_transaction(self, connection: Any) -> bool:
        return not connection.get_autocommit()

    def classify(self, error: Exception) -> Fault:
        if re.search("(?i)certificate.verify.failed|SSL is required", str(error)):
            return Fault.PERMANENT
        return self._faults.get(error.args[0] if error.args else 0, Fault.UNREACHABLE)


class PostgreSQL(Server):
    connect_args: ClassVar[dict[str, Any]] = {"connect_timeout": TIMEOUT}
    needs_watchdog = True  # libpq has no read timeout
    unsafe_settings = (
        ("SHOW transaction_read_only", ("off",), "read-only is {}: this server takes no locks"),
        ("SHOW fsync", ("on",), "fsync is {}: a crash can forget a held lock"),
        (
            "SHOW synchronous_commit",
            ("on", "local", "remote_write", "remote_apply"),
            "synchronous_commit is {}: a crash can forget a held lock",
        ),
    )

    def in_transaction(self, connection: Any) -> bool:
        if hasattr(connection, "is_in_transaction"):  # asyncpg, under run_sync()
            return bool(connection.is_in_transaction())
        return bool(connection.info.transaction_status)

    def classify(self, error: Exception) -> Fault:
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
        if state == "42P01":
            return Fault.NO_TABLE
        if state == "55P03":
            return Fault.BLOCKED
        if state == "53100":
            return Fault.FULL
        # The last three come from two sessions creating the table at once.
        if state in ("40P01", "40001", "23505", "42P07", "42710"):
            return Fault.DEADLOCK
        # An error while connecting has no state, only the text of each attempt. After a broken TLS
        # handshake libpq tries plaintext, whose refusal says nothing of the set-up.
        if not state and re.search(
            "SSL SYSCALL|SSL error: (?!.*(certificate|unknown ca))|SSL negotiation"
            "|closed the connection|timeout expired|Connection (refused|reset)",
            str(error),
        ):
            return Fault.UNREACHABLE
        refused_login = re.search(
            "authentication failed|does not exist|no such (database|user)|pg_hba.conf|no password"
            "|permission denied|not permitted to log in|certificate|invalid (connection|dsn|ssl)"
            "|does not support SSL",
            str(error),
        )
        if state[:2] in ("22", "23", "28", "3D", "3F", "42") or refused_login:
            return Fault.PERMANENT
        return Fault.UNREACHABLE


class SQLite(Server):
    connect_args: ClassVar[dict[str, Any]] = {"timeout": TIMEOUT}
    is_remote = False
    unsafe_settings = (
        ("PRAGMA synchronous", ("2", "3"), "synchronous is {}: a crash can forget a held lock"),
    )

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.in_transaction)

    def classify(self, error: Exception) -> Fault:
        text = str(error)
        if "no such table" in text:
            return Fault.NO_TABLE
        if "is locked" in text:
            return Fault.BLOCKED
        if "is full" in text:
            return Fault.FULL
        return Fault.UNREACHABLE if "disk" in text and "malformed" not in text else Fault.PERMANENT


SERVERS: dict[str, type[MySQL | PostgreSQL | SQLite]] = {
    "mysql": MySQL,
    "mariadb": MySQL,
    "postgresql": PostgreSQL,
    "sqlite": SQLite,
}
