"""The statements that find the next waiters.

Workers repeat them, so each reads one row for each lane, however many wait in it.
"""

from collections.abc import Collection
from typing import NamedTuple

from . import keys
from .lanes import ALONE, Waiter
from .records import (
    FOR_MESSAGE,
    FOR_WAITER,
    GATE,
    MICROSECONDS,
    STUCK_AFTER,
)
from .store import Store, marks
from .waiters import in_lanes, is_live, is_set, run, select

LANES_PER_POLL = 1000
ENDINGS_PER_POLL = 50
_EVERY = 10**9


class Poll(NamedTuple):
    tags: set[str]  # digests of those whose waiters may be able to run
    stuck: set[str]  # and of those that have long been reserved for a waiter
    ended: bool
    any_lanes: bool
    go_on_after: str


def poll(store: Store, after: str, brokers: Collection[str]) -> Poll:
    """One statement, which looks at a page of lanes and for waiters that have ended."""
    sql = store.sql
    slot = sql.concat(f"SUBSTR(found, 1, {keys.DIGEST_LENGTH})", f"':{keys.LOCK}:0'")
    is_full = (
        f"SUBSTR(found, {keys.DIGEST_LENGTH + 1}, 1) = '{ALONE}' AND {sql.running} "
        f"AND owner <> '{GATE}' AND owner NOT LIKE %s"
    )
    is_stuck = (
        f"owner LIKE %s AND {sql.running} "
        f"AND acquired_at < {sql.now} - {STUCK_AFTER * MICROSECONDS}"
    )
    rows = run(
        store,
        f"SELECT found, CASE WHEN {is_stuck} THEN 'stuck' WHEN {is_full} THEN 'full' "
        f"ELSE 'open' END "
        f"FROM ({sql.distinct('lane', 1, LANES_PER_POLL)}) AS lanes "
        f"LEFT JOIN {sql.table} ON lock_key = {slot} UNION ALL "
        f"SELECT attempt, 'ended' FROM ({_ended(store, brokers, 1)}) AS ended",
        (f"%{FOR_WAITER}%", f"%{FOR_MESSAGE}%", after, keys.LAST_TAG, *brokers),
    ).rows
    lanes = [lane for lane, state in rows if state != "ended"]
    return Poll(
        {
            lane[: keys.DIGEST_LENGTH]
            for lane, state in rows
            if state == "open" or (state == "stuck" and lane[keys.DIGEST_LENGTH] != ALONE)
        },
        {lane[: keys.DIGEST_LENGTH] for lane, state in rows if state == "stuck"},
        len(rows) > len(lanes),
        bool(lanes or after),
        max(lanes) if len(lanes) == LANES_PER_POLL else "",
    )


def ended(store: Store, brokers: Collection[str]) -> list[str]:
    rows = run(store, _ended(store, brokers, ENDINGS_PER_POLL), [*brokers]).rows
    return sorted({attempt for (attempt,) in rows})


def any_on(store: Store, digests: Collection[str]) -> bool:
    lanes, bounds = in_lanes(digests)
    return bool(run(store, f"SELECT 1 FROM {store.sql.waiters} WHERE {lanes} LIMIT 1", bounds).rows)


def heads(store: Store, digests: Collection[str], most: int = LANES_PER_POLL) -> list[Waiter]:
    """The first waiter in each of a tag's first lanes. Lanes that want it alone sort first."""
    sql = store.sql
    head = _in_order(store, "attempt", "lane", "found", 1)
    lanes = f"({sql.distinct('lane', len(digests), most)}) AS lanes"
    source = (
        f"(SELECT found, ({head}) AS head FROM {lanes} LIMIT {_EVERY}) AS heads "
        f"JOIN {sql.waiters} AS w ON w.attempt = head AND w.lane = found"
    )
    return select(store, source, keys.spans(digests))


def first(store: Store, digests: Collection[str], most: int) -> list[Waiter]:
    """Each tag's first waiters, whatever their lanes."""
    of_tag = _in_order(store, "attempt AS head, lane AS found", "tag_key", "%s", most)
    union = " UNION ALL ".join(f"SELECT * FROM ({of_tag}) AS t{n}" for n in range(len(digests)))
    source = (
        f"({union}) AS heads JOIN {store.sql.waiters} AS w ON w.attempt = head AND w.lane = found"
    )
    return select(store, source, [*digests])


def routes(store: Store) -> list[str]:
    query = store.sql.distinct("route", 1, _EVERY)
    return [route for (route,) in run(store, query, ("", keys.LAST_TAG)).rows]


def _in_order(store: Store, columns: str, key: str, value: str, most: int) -> str:
    """A waiter that a worker has claimed is passed over, unless it is ordered."""
    return (
        f"SELECT {columns} FROM {store.sql.waiters} AS h WHERE h.{key} = {value} "
        f"AND h.{is_live(store)} "
        f"AND (h.policy = 'ordered' OR NOT {is_set(store, keys.CLAIM, 'h.attempt')}) "
        # Unless the order names the key too, MySQL sorts all that have it.
        f"ORDER BY h.{key}, h.priority, h.since, h.sent_at, h.attempt LIMIT {most}"
    )


def _ended(store: Store, brokers: Collection[str], most: int) -> str:
    return (
        f"SELECT attempt FROM {store.sql.waiters} AS w WHERE ends_at <= {store.sql.now} "
        f"AND broker IN ({marks(brokers)}) AND NOT {is_set(store, keys.CLAIM, 'w.attempt')} "
        f"ORDER BY ends_at LIMIT {most}"
    )
