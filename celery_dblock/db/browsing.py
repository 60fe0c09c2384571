"""Locks and waiters a page at a time, with a search, for a web page.

The database sorts and counts only keys. A page's rows are then read by key.
"""

from collections.abc import Collection, Sequence
from typing import Any

from ..values import MAX_TAG_LENGTH
from . import keys, waiters
from .lanes import Waiter
from .records import GATE, Row, escape
from .store import Store, batches, marks

_SEARCHED = ("tag", "task_name", "task_id")


def count_locks(store: Store, search: str) -> int:
    source, parameters = _locks(store, search)
    return int(store.connections.execute(f"SELECT COUNT(*) FROM {source}", parameters).rows[0][0])


def locks(store: Store, search: str, offset: int, limit: int) -> list[Row]:
    """The longest held first."""
    source, parameters = _locks(store, search)
    query = f"SELECT lock_key FROM {source} ORDER BY acquired_at, lock_key LIMIT %s OFFSET %s"
    found = store.connections.execute(query, [*parameters, limit, offset]).rows
    return locks_by_key(store, [key for (key,) in found])


def locks_by_key(store: Store, row_keys: Sequence[str]) -> list[Row]:
    rows = [row for batch in batches(row_keys) for row in store.read(batch) if row.taken]
    return sorted(rows, key=lambda row: (row.acquired_at, row.key))


def count_waiters(store: Store, search: str) -> int:
    source, parameters = _waiters(store, search)
    return int(waiters.run(store, f"SELECT COUNT(*) FROM {source}", parameters).rows[0][0])


def waiting(store: Store, search: str, offset: int, limit: int) -> list[Waiter]:
    """The longest waiting first. A task that waits for several tags has a row for each."""
    source, parameters = _waiters(store, search)
    query = (
        f"SELECT attempt, lane FROM {source} "
        f"ORDER BY since, sent_at, attempt, lane LIMIT %s OFFSET %s"
    )
    page = [tuple(key) for key in waiters.run(store, query, [*parameters, limit, offset]).rows]
    rows = {(row.attempt, row.lane): row for row in waiters.read(store, [a for a, _ in page])}
    return [rows[key] for key in page if key in rows]


def attempts_until(store: Store, search: str, until: int) -> list[str]:
    """Those that match, and were waiting at this time on the database's clock."""
    source, parameters = _waiters(store, search)
    query = f"SELECT attempt FROM {source} AND since <= %s"
    return sorted({attempt for (attempt,) in waiters.run(store, query, [*parameters, until]).rows})


def waiting_by_attempt(store: Store, attempts: Collection[str]) -> list[Waiter]:
    rows = waiters.read(store, sorted(set(attempts) - _running(store)))
    return sorted(rows, key=lambda row: (row.since, row.sent_at, row.attempt, row.lane))


def _locks(store: Store, search: str) -> tuple[str, list[Any]]:
    matches, patterns = _matches(search)
    taken = f"lock_key < %s AND owner <> %s AND {store.sql.taken}"
    return f"{store.sql.table} WHERE {taken}{matches}", [keys.LAST_TAG, GATE, *patterns]


def _waiters(store: Store, search: str) -> tuple[str, list[Any]]:
    """Names as few columns as it can: if one index has them all, MySQL is ten times as fast.

    Done markers are left to the read of a page, since a look-up for each row takes too long.
    """
    sql, (matches, patterns) = store.sql, _matches(search)
    # A search reads every row, and MariaDB would fetch each through this column's index.
    lane = "SUBSTR(lane, 1, 1)" if search else "lane"
    where = f"{lane} < '{keys.LAST_TAG}'{matches}"
    if waiters.run(store, f"SELECT MIN(ends_at) <= {sql.now} FROM {sql.waiters}").rows[0][0]:
        where += f" AND {waiters.is_live(store)}"
    if running := _running(store):
        where += f" AND attempt NOT IN ({marks(running)})"
    return f"{sql.waiters} WHERE {where}", [*patterns, *running]


def _running(store: Store) -> set[str]:
    """With acks_late, a waiter's row stays while its task runs."""
    claims = [row for row in store.read((), [keys.CLAIM]) if row.taken]
    fetched = waiters.read(store, [row.key.removeprefix(keys.CLAIM) for row in claims])
    if not fetched:
        return set()
    holders = store.holders({row.lane[: keys.DIGEST_LENGTH] for row in fetched})
    task_ids = {row.task_id for row in holders if row.running and not row.reserved}
    return {row.attempt for row in fetched if row.task_id in task_ids}


def _matches(search: str) -> tuple[str, list[str]]:
    if not search:
        return "", []
    text = escape(search[:MAX_TAG_LENGTH]).lower()
    pattern = "".join(f"!{letter}" if letter in "!%_" else letter for letter in text)
    terms = " OR ".join(f"LOWER({column}) LIKE %s ESCAPE '!'" for column in _SEARCHED)
    return f" AND ({terms})", [f"%{pattern}%"] * len(_SEARCHED)
