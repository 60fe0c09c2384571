"""All that differs between the databases: SQL, session set-up and the meaning of errors."""

import re
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar

from .records import TIMEOUT, Displaces, Row

_REPLACED = (
    *("host", "pid", "task_id", "task_name", "ttl", "finishing"),
    *("acquired_at", "expires_at", "held_until"),
)


class Fault(Enum):
    UNREACHABLE = auto()
    DEADLOCK = auto()
    BLOCKED = auto()
    NO_TABLE = auto()
    PERMANENT = auto()


class Dialect(ABC):
    """Statements use ``%s`` for parameters and run alone, in autocommit."""

    now: ClassVar[str]  # the statement's start in microseconds since 1970, whatever the time zone
    read_only: ClassVar[str]
    connect_args: ClassVar[dict[str, Any]]
    session_setup: ClassVar[tuple[str, ...]] = ()
    placeholder = "%s"
    greatest = "GREATEST"
    least = "LEAST"
    by_key = ""  # keeps the planner from scanning, and so locking, other rows
    bounded_wait = ""
    needs_watchdog = False
    # (query, values that are safe, what any other value means)
    weaknesses: ClassVar[tuple[tuple[str, tuple[str, ...], str], ...]]

    def __init__(self, table: str) -> None:
        self.table = table
        self.free_at = f"{self.greatest}(expires_at, held_until)"
        self.running = f"(ttl > 0 AND expires_at > {self.now})"
        self.taken = f"({self.running} OR held_until > {self.greatest}({self.now}, acquired_at))"
        # One text column parses several times faster than fourteen. No stored text has a tab.
        self.row = self.joined("lock_key", *Row._fields[1:-1], self.now)

    def joined(self, *columns: str) -> str:
        return f"CONCAT_WS('\t', {', '.join(columns)})"

    def learn(self, connection: Any) -> None:  # noqa: B027
        """Adapt to the server behind a new connection."""

    def take(self, count: int, displaces: Displaces) -> str:
        new = "excluded.{}".format
        changes = ", ".join(f"{column} = {new(column)}" for column in ("owner", *_REPLACED))
        return (
            f"{self._insert(count, self.first_now, self.now)} "
            f"ON CONFLICT (lock_key) DO UPDATE SET {changes}, "
            f"token = {self.greatest}({self.table}.token + 1, excluded.token) "
            f"WHERE {self._may_take(displaces, 'excluded.{}')} RETURNING owner, token"
        )

    @property
    def first_now(self) -> str:
        return self.now

    def winners(self, rows: list[Any], insert_id: int, bids: dict[str, int | None]) -> Any:
        """The tokens, by owner, of the bids that a take is known to have won."""
        return dict(rows)

    def update(self, changes: str, where: str, *, wait: bool) -> str:
        """With ``wait=False``, rows that a transaction has locked are left out."""
        return f"UPDATE {self.table}{self.by_key} SET {changes} WHERE {where}{self.bounded_wait}"

    def delete(self, where: str) -> str:
        """Rows that a transaction has locked are left out."""
        return f"DELETE FROM {self.table} WHERE {where}"

    @abstractmethod
    def fence(self, where: str) -> str:
        """Match the row by a current read, and keep it from changing until the commit."""

    @abstractmethod
    def in_transaction(self, connection: Any) -> bool: ...

    @abstractmethod
    def classify(self, error: Exception) -> Fault: ...

    def _insert(self, count: int, first_now: str, same_now: str) -> str:
        def row(now: str) -> str:
            return (
                f"(%s, %s, %s, %s, %s, %s, %s, %s, 0, {now}, "
                f"{same_now} + %s, {same_now} + %s, COALESCE(%s, {same_now}))"
            )

        return (
            f"INSERT INTO {self.table} (lock_key, owner, tag, host, pid, task_id, task_name, ttl, "
            f"finishing, acquired_at, expires_at, held_until, token) "
            f"VALUES {', '.join([row(first_now), *[row(self.now)] * (count - 1)])}"
        )

    def _may_take(self, displaces: Displaces, new_column: str) -> str:
        old, new = self.table, new_column.format
        lapsed = f"({old}.ttl = 0 OR {old}.expires_at <= {new('acquired_at')})"
        cooled = f"{old}.held_until <= {self.greatest}({new('acquired_at')}, {old}.acquired_at)"
        same_task = f"{old}.task_id = {new('task_id')}"
        free = {
            "nobody": f"{lapsed} AND {cooled}",
            "own_cooldown": f"{lapsed} AND ({cooled} OR {same_task})",
            "own_task": f"{lapsed} OR {same_task} OR {old}.finishing = 1",
            "anybody": "1 = 1",
        }[displaces]
        return f"{free} OR {old}.owner = {new('owner')}"


class MySQL(Dialect):
    now = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    read_only = "@@read_only"
    by_key = " FORCE INDEX (PRIMARY)"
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
    weaknesses = (
        (_variable("read_only"), ("OFF",), "read_only is {}: this server takes no locks"),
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
        1146: Fault.NO_TABLE,
        1205: Fault.BLOCKED,
        1213: Fault.DEADLOCK,
        **dict.fromkeys(
            # Rights and logins; unknown database or column; syntax; size; binlog format; TLS.
            (
                *(1044, 1045, 1130, 1142, 1143, 1251, 1698, 1820, 1862, 2059, 3118, 4151),
                *(1046, 1049, 1054, 1064, 1364, 1406, 1665, 3159),
            ),
            Fault.PERMANENT,
        ),
    }
    _has_row_alias = False

    def learn(self, connection: Any) -> None:
        version = connection.get_server_info()
        numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
        self._has_row_alias = "mariadb" not in version.lower() and numbers >= (8, 0, 19)

    def take(self, count: int, displaces: Displaces) -> str:
        """There is no RETURNING, so the insert id brings the answer in the same round trip.

        It is the statement's clock if every row was won with the token that it bid, else zero.
        """
        alias, new = (" AS new", "new.{}") if self._has_row_alias else ("", "VALUES({})")
        old, token = self.table, new.format("token")
        won = f"{old}.owner = {new.format('owner')}"
        changes = ", ".join(f"{c} = IF({won}, {new.format(c)}, {old}.{c})" for c in _REPLACED)
        return (
            f"{self._insert(count, f'LAST_INSERT_ID({self.now})', 'acquired_at')}{alias} "
            f"ON DUPLICATE KEY UPDATE "
            f"owner = IF({self._may_take(displaces, new)}, {new.format('owner')}, {old}.owner), "
            f"token = IF({won} AND {old}.token < {token}, {token}, "
            f"{old}.token + ({won}) + LAST_INSERT_ID(0)), {changes}"
        )

    def winners(self, rows: list[Any], insert_id: int, bids: dict[str, int | None]) -> Any:
        return {owner: token or insert_id for owner, token in bids.items()} if insert_id else {}

    def update(self, changes: str, where: str, *, wait: bool) -> str:
        if wait:
            return super().update(changes, where, wait=True)
        return f"UPDATE {self._unlocked(where)} SET {changes}"

    def delete(self, where: str) -> str:
        return f"DELETE {self.table} FROM {self._unlocked(where)}"

    def _unlocked(self, where: str) -> str:
        # The LIMIT keeps the subquery from being merged into the join, which would wait.
        return (
            f"(SELECT lock_key AS unlocked_key FROM {self.table}{self.by_key} WHERE {where} "
            f"LIMIT 1000000 FOR UPDATE SKIP LOCKED) AS unlocked "
            f"STRAIGHT_JOIN {self.table}{self.by_key} ON lock_key = unlocked_key"
        )

    def fence(self, where: str) -> str:
        return f"SELECT 1 FROM {self.table} WHERE {where} LOCK IN SHARE MODE"

    def in_transaction(self, connection: Any) -> bool:
        return not connection.get_autocommit()

    def classify(self, error: Exception) -> Fault:
        if re.search("(?i)certificate.verify.failed|SSL is required", str(error)):
            return Fault.PERMANENT
        return self._faults.get(error.args[0] if error.args else 0, Fault.UNREACHABLE)


class PostgreSQL(Dialect):
    now = "(EXTRACT(EPOCH FROM statement_timestamp()) * 1000000)::bigint"
    read_only = "(current_setting('transaction_read_only') = 'on')::int"
    connect_args: ClassVar[dict[str, Any]] = {"connect_timeout": TIMEOUT}
    needs_watchdog = True  # libpq has no read timeout
    # Set inside each statement: behind PgBouncer, session settings reach other clients instead.
    _lock_timeout = "set_config('lock_timeout', '1s', true)"
    bounded_wait = f" AND {_lock_timeout} <> ''"
    weaknesses = (
        ("SHOW transaction_read_only", ("off",), "read-only is {}: this server takes no locks"),
        ("SHOW fsync", ("on",), "fsync is {}: a crash can forget a held lock"),
        (
            "SHOW synchronous_commit",
            ("on", "local", "remote_write", "remote_apply"),
            "synchronous_commit is {}: a crash can forget a held lock",
        ),
    )

    @property
    def first_now(self) -> str:
        return f"(SELECT {self.now} FROM {self._lock_timeout})"

    def update(self, changes: str, where: str, *, wait: bool) -> str:
        return super().update(changes, where if wait else self._unlocked(where), wait=wait)

    def delete(self, where: str) -> str:
        return super().delete(self._unlocked(where) + self.bounded_wait)

    def _unlocked(self, where: str) -> str:
        return (
            f"lock_key = ANY (ARRAY("
            f"SELECT lock_key FROM {self.table} WHERE {where} FOR UPDATE SKIP LOCKED))"
        )

    def fence(self, where: str) -> str:
        return f"SELECT 1 FROM {self.table} WHERE {where} FOR SHARE"

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.info.transaction_status)

    def classify(self, error: Exception) -> Fault:
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
        if state == "42P01":
            return Fault.NO_TABLE
        if state == "55P03":
            return Fault.BLOCKED
        # The last three come from two sessions creating the table at once.
        if state in ("40P01", "40001", "23505", "42P07", "42710"):
            return Fault.DEADLOCK
        # An error while connecting has no state, only its text.
        refused_login = re.search(
            "authentication failed|does not exist|no such (database|user)|pg_hba.conf|no password"
            "|permission denied|not permitted to log in|certificate|invalid (connection|dsn|ssl)"
            "|does not support SSL",
            str(error),
        )
        if state[:2] in ("22", "23", "28", "3D", "3F", "42") or refused_login:
            return Fault.PERMANENT
        return Fault.UNREACHABLE


class SQLite(Dialect):
    now = "(CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000)"
    read_only = "0"
    placeholder = "?"
    greatest = "MAX"
    least = "MIN"
    connect_args: ClassVar[dict[str, Any]] = {"timeout": TIMEOUT, "check_same_thread": False}
    weaknesses = (
        ("PRAGMA synchronous", ("2", "3"), "synchronous is {}: a crash can forget a held lock"),
    )

    def joined(self, *columns: str) -> str:
        return " || '\t' || ".join(columns)

    def fence(self, where: str) -> str:
        return f"UPDATE {self.table} SET owner = owner WHERE {where} RETURNING 1"

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.in_transaction)

    def classify(self, error: Exception) -> Fault:
        text = str(error)
        if "no such table" in text:
            return Fault.NO_TABLE
        if "is locked" in text:
            return Fault.BLOCKED
        return Fault.UNREACHABLE if "disk" in text and "malformed" not in text else Fault.PERMANENT


DIALECTS: dict[str, type[MySQL | PostgreSQL | SQLite]] = {
    "mysql": MySQL,
    "mariadb": MySQL,
    "postgresql": PostgreSQL,
    "sqlite": SQLite,
}
