"""The SQL that differs between the databases."""

import re
from typing import Any, ClassVar

from .records import Displaces, Row

_REPLACED = (
    *("host", "pid", "task_id", "task_name", "ttl", "finishing"),
    *("acquired_at", "expires_at", "held_until"),
)


class Dialect:
    """Statements use ``%s`` for parameters and run alone, in autocommit."""

    now: ClassVar[str]  # the statement's start in microseconds since 1970, whatever the time zone
    read_only: ClassVar[str]
    placeholder = "%s"
    greatest = "GREATEST"
    least = "LEAST"
    by_key = ""  # keeps the planner from scanning, and so locking, other rows
    bounded_wait = ""

    def __init__(self, table: str, waiters: str) -> None:
        self.table = table
        self.waiters = waiters
        self.free_at = f"{self.greatest}(expires_at, held_until)"
        self.running = f"(ttl > 0 AND expires_at > {self.now})"
        self.taken = f"({self.running} OR held_until > {self.greatest}({self.now}, acquired_at))"
        # One text column parses several times faster than fourteen. No stored text has a tab.
        self.row = self.joined("lock_key", *Row._fields[1:-1], self.now)

    def joined(self, *columns: str) -> str:
        return f"CONCAT_WS('\t', {', '.join(columns)})"

    def learn(self, connection: Any) -> None:
        """Adapt to the server behind a new connection."""

    def upsert(self, count: int, displaces: Displaces) -> str:
        new = "excluded.{}".format
        # On PostgreSQL, assigning the key makes a take wait for a fence's FOR KEY SHARE.
        changes = ", ".join(f"{c} = {new(c)}" for c in ("lock_key", "owner", *_REPLACED))
        return (
            f"{self._insert(count, self.first_now, self.now)} "
            f"ON CONFLICT (lock_key) DO UPDATE SET {changes}, "
            f"token = {self.greatest}({self.table}.token + 1, excluded.token) "
            f"WHERE {self._is_free(displaces, 'excluded.{}')} RETURNING lock_key, token"
        )

    @property
    def first_now(self) -> str:
        return self.now

    def winners(self, rows: list[Any], insert_id: int, tokens: dict[str, int | None]) -> Any:
        """The tokens, by key, of the rows that an upsert is known to have won."""
        return dict(rows)

    def concat(self, *parts: str) -> str:
        return f"({' || '.join(parts)})"

    def distinct(self, column: str, spans: int, most: int) -> str:
        """A query for the waiters' first distinct values in each span, given by two parameters.

        It steps from value to value in the index, so its cost does not grow with their rows.
        """
        following = f"(SELECT MIN({column}) FROM {self.waiters} WHERE {column} > {{}})"
        return (
            f"WITH RECURSIVE steps (found, high, depth) AS ("
            f"SELECT {following.format('column1')}, column2, 1 "
            f"FROM (VALUES {', '.join(['(%s, %s)'] * spans)}) AS spans UNION ALL "
            f"SELECT {following.format('found')}, high, depth + 1 FROM steps "
            f"WHERE found < high AND depth < {most}) "
            f"SELECT found FROM steps WHERE found < high"
        )

    def insert_if_new(self, insert: str) -> str:
        return f"{insert} ON CONFLICT DO NOTHING"

    def update(self, changes: str, where: str, *, wait: bool) -> str:
        """With ``wait=False``, rows that a transaction has locked are left out."""
        return f"UPDATE {self.table}{self.by_key} SET {changes} WHERE {where}{self.bounded_wait}"

    def delete(self, where: str) -> str:
        """Rows that a transaction has locked are left out."""
        return f"DELETE FROM {self.table} WHERE {where}"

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

    def _is_free(self, displaces: Displaces, new_column: str) -> str:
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
    read_only = "IF(@@innodb_read_only, 1, @@read_only)"
    by_key = " FORCE INDEX (PRIMARY)"
    _has_row_alias = False

    def learn(self, connection: Any) -> None:
        version = connection.get_server_info()
        numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
        self._has_row_alias = "mariadb" not in version.lower() and numbers >= (8, 0, 19)

    def upsert(self, count: int, displaces: Displaces) -> str:
        """There is no RETURNING, so the insert id brings the answer in the same round trip.

        It is the statement's clock if every row was won with the token it asked for, else zero.
        """
        alias, new = (" AS new", "new.{}") if self._has_row_alias else ("", "VALUES({})")
        old, token = self.table, new.format("token")
        won = f"{old}.owner = {new.format('owner')}"
        changes = ", ".join(f"{c} = IF({won}, {new.format(c)}, {old}.{c})" for c in _REPLACED)
        return (
            f"{self._insert(count, f'LAST_INSERT_ID({self.now})', 'acquired_at')}{alias} "
            f"ON DUPLICATE KEY UPDATE "
            f"owner = IF({self._is_free(displaces, new)}, {new.format('owner')}, {old}.owner), "
            f"token = IF({won} AND {old}.token < {token}, {token}, "
            f"{old}.token + ({won}) + LAST_INSERT_ID(0)), {changes}"
        )

    def winners(self, rows: list[Any], insert_id: int, tokens: dict[str, int | None]) -> Any:
        return {key: token or insert_id for key, token in tokens.items()} if insert_id else {}

    def concat(self, *parts: str) -> str:
        return f"CONCAT({', '.join(parts)})"

    def distinct(self, column: str, spans: int, most: int) -> str:
        span = (
            f"(SELECT {column} AS found FROM {self.waiters} WHERE {column} > %s AND {column} < %s "
            f"GROUP BY {column} ORDER BY {column} LIMIT {most})"
        )
        return " UNION ALL ".join([span] * spans)

    def insert_if_new(self, insert: str) -> str:
        return f"{insert} ON DUPLICATE KEY UPDATE since = since"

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


class PostgreSQL(Dialect):
    now = "(EXTRACT(EPOCH FROM statement_timestamp()) * 1000000)::bigint"
    read_only = "(current_setting('transaction_read_only') = 'on')::int"
    # Set inside each statement: behind PgBouncer, session settings reach other clients instead.
    _lock_timeout = "set_config('lock_timeout', '1s', true)"
    bounded_wait = f" AND {_lock_timeout} <> ''"

    @property
    def first_now(self) -> str:
        return f"(SELECT {self.now} FROM {self._lock_timeout})"

    def update(self, changes: str, where: str, *, wait: bool) -> str:
        # After FOR UPDATE, a renewal would count as a change of key and fail a fence.
        rows = where if wait else self._unlocked(where, "NO KEY UPDATE")
        return super().update(changes, rows, wait=wait)

    def delete(self, where: str) -> str:
        return super().delete(self._unlocked(where, "UPDATE") + self.bounded_wait)

    def _unlocked(self, where: str, strength: str) -> str:
        return (
            f"lock_key = ANY (ARRAY("
            f"SELECT lock_key FROM {self.table} WHERE {where} FOR {strength} SKIP LOCKED))"
        )


class SQLite(Dialect):
    now = "(CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000)"
    read_only = "0"
    placeholder = "?"
    greatest = "MAX"
    least = "MIN"

    def joined(self, *columns: str) -> str:
        return " || '\t' || ".join(columns)


DIALECTS: dict[str, type[MySQL | PostgreSQL | SQLite]] = {
    "mysql": MySQL,
    "mariadb": MySQL,
    "postgresql": PostgreSQL,
    "sqlite": SQLite,
}
