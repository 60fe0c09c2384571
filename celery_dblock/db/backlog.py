"""The statements that count waiters, for ``lock_status`` and the gauges."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple
from weakref import WeakKeyDictionary

from . import keys
from .lanes import KIND_ENDS
from .records import MICROSECONDS, Lock, escape, unescape
from .store import Store, batches, marks
from .waiters import in_lanes, is_live, run

# A survey that took over _QUICK seconds serves for _REUSE times as long as it took.
_QUICK, _REUSE, _LONGEST_REUSE = 0.05, 50, 30


class Backlog(NamedTuple):
    """The waiters of one task on one queue."""

    task_name: str
    queue: str
    size: int
    longest_wait: float


@dataclass
class _Cache:
    turn: threading.Lock = field(default_factory=threading.Lock)
    found: list[Backlog] = field(default_factory=list)
    good_until: float = 0


_caches: WeakKeyDictionary[Store, _Cache] = WeakKeyDictionary()


def count(store: Store, locks: Sequence[Lock]) -> int:
    """How many wait for any of these tags. It reads only their part of an index."""
    lanes, bounds = in_lanes([lock.digest for lock in locks])
    live = _without(store, f"{_ended(store)} AND {lanes}")
    query = f"SELECT COUNT(DISTINCT attempt) FROM {live} AND {lanes}"
    return int(run(store, query, bounds * 2).rows[0][0])


def count_started(store: Store, locks: Sequence[Lock], running_ids: Sequence[str]) -> int:
    """How many of those are these running tasks. With acks_late, a row stays until its end."""
    (lanes, bounds), total = in_lanes([lock.digest for lock in locks]), 0
    for batch in batches(running_ids):
        query = (
            f"SELECT DISTINCT attempt FROM {store.sql.waiters} "
            f"WHERE task_key IN ({marks(batch)}) AND {lanes} AND {is_live(store)}"
        )
        if found := run(store, query, [*map(keys.digest, batch), *bounds]).rows:
            claims = store.read([keys.CLAIM + attempt for (attempt,) in found])
            total += sum(claim.running for claim in claims)  # a retry of one has no claim
    return total


def unique_copy(
    store: Store, task_name: str, locks: Sequence[Lock], running_ids: Collection[str]
) -> str | None:
    """The id of the waiter into which a task with ``unique`` and "coalesce" folds its sends."""
    lanes, bounds = in_lanes([locks[0].digest])
    found = run(
        store,
        f"SELECT task_id, locks FROM {store.sql.waiters} WHERE {lanes} AND {is_live(store)} "
        f"AND policy = 'unique' AND task_name = %s ORDER BY sent_at DESC",
        [*bounds, escape(task_name)],
    ).rows
    ids = (unescape(task_id) for task_id, its in found if all(x.key in its for x in locks))
    return next((task_id for task_id in ids if task_id not in running_ids), None)


def recent_survey(store: Store) -> list[Backlog]:
    """A slow survey is reused, since all of a worker's processes ask their keeper at once."""
    cache = _caches.setdefault(store, _Cache())
    with cache.turn:
        if (began := monotonic()) >= cache.good_until:
            cache.found = _survey(store)
            took = monotonic() - began
            cache.good_until = began + min(_REUSE * took, _LONGEST_REUSE) * (took > _QUICK)
        return cache.found


def _survey(store: Store) -> list[Backlog]:
    """All waiters that no worker has fetched. It scans an index, and so never the messages."""
    sql, route = store.sql, f"SUBSTR(lane, {KIND_ENDS + 1})"
    gone = (
        f"{_ended(store)} UNION SELECT SUBSTR(lock_key, {len(keys.CLAIM) + 1}) FROM {sql.table} "
        f"WHERE lock_key BETWEEN %s AND %s AND {sql.running}"
    )
    sums = (
        f"SELECT COUNT(DISTINCT attempt) AS size, MIN(since) AS oldest, MAX(attempt) AS sample "
        f"FROM {_without(store, gone)} AND lane < %s GROUP BY {route}"
    )
    rows = run(
        store,
        f"SELECT task_name, queue, SUM(size), {sql.now} - MIN(oldest) FROM ("
        f"SELECT DISTINCT sample, task_name, queue, size, oldest FROM ({sums}) AS sums "
        f"JOIN {sql.waiters} ON attempt = sample) AS routes GROUP BY task_name, queue",
        (*keys.span(keys.CLAIM), keys.LAST_TAG),
    ).rows
    return [
        Backlog(unescape(name), unescape(queue), int(size), max(0, int(wait)) / MICROSECONDS)
        for name, queue, size, wait in rows
    ]


def _without(store: Store, attempts: str) -> str:
    """The table and the start of a condition. NOT IN can take quadratic time on PostgreSQL."""
    others = f"({attempts} LIMIT {10**9}) AS others"  # the LIMIT has it evaluated once
    return f"{store.sql.waiters} LEFT JOIN {others} ON gone = attempt WHERE gone IS NULL"


def _ended(store: Store) -> str:
    return f"SELECT attempt AS gone FROM {store.sql.waiters} WHERE ends_at <= {store.sql.now}"
