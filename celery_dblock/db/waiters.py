"""The statements on the waiters' table.

A waiter has one row for each of its tags. Waiters that want the same locks and need the same kind
of worker form a lane, and only a lane's first can be next. Every statement here that a worker
repeats reads one row for each lane, however many wait in it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from . import keys
from .records import (
    FOR_MESSAGE,
    FOR_WAITER,
    GATE,
    MICROSECONDS,
    STUCK_AFTER,
    Lock,
    as_datetime,
    escape,
    unescape,
)
from .store import PAGE, Store, batches, marks

if TYPE_CHECKING:
    from .connections import Reply

NEVER = 2**62
FIRST = -1  # a priority ahead of any broker's
LANES_PER_POLL = 1000
ENDINGS_PER_POLL = 50
_EVERY = 10**9
# A worker renews its routes' markers after a third of this. A waiter whose route has had none
# for this long is stranded.
ROUTE_LIFE = 30
_KEEP_ENDED = 86400 * MICROSECONDS  # for a worker of its broker, which must store its state

# Endings. A standby is a send that `unique` absorbed, kept in case the other copy never runs.
EXPIRED, REVOKED, CANCELLED, SUPERSEDED = "expired", "revoked", "cancelled", "superseded"
UNDECODABLE = "refused as undecodable"
RESEND, RESEND_AS_NEW = "resend", "resend as new"
_STANDBY = f"ending IN ('{RESEND}', '{RESEND_AS_NEW}')"

# A lane's key: the tag's digest, one of these letters, then digests of its kind and its route.
_ALONE, _OTHER = "a", "o"  # whether a holder of slot 0 is sure to keep it waiting
_KIND_ENDS = keys.DIGEST_LENGTH + 17
_TEXTS = ("tag", "task_id", "task_name", "queue")


@dataclass(frozen=True, slots=True)
class WaiterInfo:
    """A task that is to run once its tag is free. Times are the database's, in UTC."""

    tag: str
    task_id: str
    task_name: str
    since: datetime
    due_at: datetime
    stranded: bool = False  # no live worker can run it


class Waiter(NamedTuple):
    """One of a waiter's rows as it was at ``now``. Times are microseconds."""

    attempt: str
    lane: str
    route: str
    broker: str
    tag: str
    task_id: str
    task_name: str
    queue: str
    policy: str
    locks: str
    ending: str
    priority: int  # the lowest goes first
    resumes: int  # it is a retry or a redelivery, so its own cooldown does not stop it
    since: int
    sent_at: int  # on the sender's clock
    due_at: int
    ends_at: int
    now: int = 0
    claimed: int = 0
    served: int = 1  # whether a live worker has said that it can run this route
    stale: int = 0  # a later trigger from its sender has started
    abandoned: int = 0  # its last worker was cut off, perhaps after it had run the task

    @property
    def digest(self) -> str:
        return self.lane[: keys.DIGEST_LENGTH]

    @property
    def rank(self) -> tuple[int, int, int, str]:
        return self.priority, self.since, self.sent_at, self.attempt

    @property
    def wanted(self) -> list[Lock]:
        """Its locks, without their tags' texts, which are each in that tag's row."""
        entries = (entry.split() for entry in self.locks.split(","))
        return [Lock(key, "", int(limit) or 1, limit == "0") for key, limit in entries]

    @property
    def stranded(self) -> bool:
        return not self.served and self.now - self.since > ROUTE_LIFE * MICROSECONDS

    def info(self) -> WaiterInfo:
        times = as_datetime(self.since), as_datetime(self.due_at)
        return WaiterInfo(self.tag, self.task_id, self.task_name, *times, self.stranded)


class NewWaiter(NamedTuple):
    attempt: str
    locks: tuple[Lock, ...]
    policy: str
    kind: str  # waiters of different kinds never share a lane
    broker: str
    queue: str
    task_id: str
    task_name: str
    stamps: Collection[str]
    priority: int
    sent_at: int | None  # None: the database's clock
    due_in: int
    ends_in: int | None
    message: bytes
    resumes: bool = False
    series: str = ""  # names its sender's newest marker
    ending: str = EXPIRED

    def lane(self, lock: Lock) -> str:
        if self.ending == RESEND:
            return "x"  # which is no tag's
        is_alone = lock.is_plain and self.policy != "replace"
        kind = keys.digest(self.kind, self.task_name, _spell(self.locks))[:16]
        return f"{lock.digest}{_ALONE if is_alone else _OTHER}{kind}{self.route[:8]}"

    @property
    def route(self) -> str:
        return route_of(self.broker, self.queue, self.task_name)


class Poll(NamedTuple):
    tags: set[str]  # digests of those whose waiters may be able to run
    stuck: set[str]  # and of those that have long been reserved for a waiter
    ended: bool
    any_lanes: bool
    go_on_after: str


def route_of(broker: str, queue: str, task_name: str) -> str:
    """What a worker needs in order to run a waiter."""
    return keys.digest(broker, queue, task_name)


# Storing.


def add(store: Store, waiters: Sequence[NewWaiter]) -> None:
    """A waiter that is there already keeps its place."""
    now = store.sql.now
    times = f"{now}, COALESCE(%s, {now}), {now} + %s, COALESCE({now} + %s, {NEVER})"
    rows = [
        (
            *(
                new.attempt,
                new.lane(lock),
                new.lane(lock)[: keys.DIGEST_LENGTH],
                new.route,
                new.broker,
                keys.digest(new.task_id),
            ),
            *map(escape, (lock.tag, new.task_id, new.task_name, new.queue)),
            *(new.policy, _spell(new.locks), " ".join(new.stamps), new.ending, new.priority),
            *(
                int(new.resumes),
                new.series,
                None if index else new.message,
                new.sent_at,
                new.due_in,
                new.ends_in,
            ),
        )
        for new in waiters
        for index, lock in enumerate(new.locks)
    ]
    insert = (
        f"INSERT INTO {store.sql.waiters} (attempt, lane, tag_key, route, broker, task_key, "
        f"{', '.join(_TEXTS)}, policy, locks, stamps, ending, priority, resumes, series, message, "
        f"since, sent_at, due_at, ends_at) VALUES "
    ) + ", ".join([f"({marks(range(18))}, {times})"] * len(rows))
    _run(store, store.sql.insert_if_new(insert), [*chain.from_iterable(rows)])


def known(store: Store, attempts: Collection[str]) -> set[str]:
    """Those that are waiting or done."""
    stored = _attempts(store, f"attempt IN ({marks(attempts)})", [*attempts])
    done = store.read([keys.DONE + attempt for attempt in attempts])
    return {*stored, *(row.key.removeprefix(keys.DONE) for row in done)}


def reschedule(store: Store, /, attempt: str, **times: int) -> None:
    changes = ", ".join(f"{column} = %s" for column in times)
    _update(store, changes, [*times.values()], [attempt])


def remove(store: Store, attempts: Sequence[str]) -> int:
    delete = f"DELETE FROM {store.sql.waiters} WHERE attempt IN "
    return sum(_run(store, f"{delete}({marks(each)})", each).matched for each in batches(attempts))


def purge(store: Store) -> None:
    long_over = f"ends_at < {store.sql.now} - {_KEEP_ENDED} AND NOT {_STANDBY}"
    remove(store, _attempts(store, long_over))


# Ending. A row that has ended stays until a worker has stored the task's state.


def end(store: Store, attempts: Sequence[str], ending: str) -> None:
    _update(store, f"ending = %s, ends_at = {store.sql.now}", [ending], attempts)


def revoke(store: Store, task_ids: Collection[str], stamps: Collection[str] = ()) -> None:
    """A standby for a revoked task goes out at once, under an id of its own."""
    found = of_tasks(store, task_ids)
    if stamps:
        stamped = f"{store.sql.waiters} AS w WHERE {' OR '.join(['stamps LIKE %s'] * len(stamps))}"
        found += _select(store, stamped, [f"%{stamp}%" for stamp in stamps])
    end(store, [w.attempt for w in found if w.ending == EXPIRED], REVOKED)
    end(store, [w.attempt for w in found if w.ending == RESEND], RESEND_AS_NEW)


def remove_standbys(store: Store, task_ids: Sequence[str]) -> None:
    theirs = f"task_key IN ({marks(task_ids)}) AND {_STANDBY}"
    remove(store, _attempts(store, theirs, [*map(keys.digest, task_ids)]))


# Finding the next.


def poll(store: Store, after: str, brokers: Collection[str]) -> Poll:
    """One statement, which looks at a page of lanes and for waiters that have ended."""
    sql = store.sql
    slot = sql.concat(f"SUBSTR(found, 1, {keys.DIGEST_LENGTH})", f"':{keys.LOCK}:0'")
    is_full = (
        f"SUBSTR(found, {keys.DIGEST_LENGTH + 1}, 1) = '{_ALONE}' AND {sql.running} "
        f"AND owner <> '{GATE}' AND owner NOT LIKE %s"
    )
    is_stuck = (
        f"owner LIKE %s AND {sql.running} "
        f"AND acquired_at < {sql.now} - {STUCK_AFTER * MICROSECONDS}"
    )
    rows = _run(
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
            if state == "open" or (state == "stuck" and lane[keys.DIGEST_LENGTH] != _ALONE)
        },
        {lane[: keys.DIGEST_LENGTH] for lane, state in rows if state == "stuck"},
        len(rows) > len(lanes),
        bool(lanes or after),
        max(lanes) if len(lanes) == LANES_PER_POLL else "",
    )


def ended(store: Store, brokers: Collection[str]) -> list[str]:
    rows = _run(store, _ended(store, brokers, ENDINGS_PER_POLL), [*brokers]).rows
    return sorted({attempt for (attempt,) in rows})


def any_on(store: Store, digests: Collection[str]) -> bool:
    within = " OR ".join(["lane BETWEEN %s AND %s"] * len(digests))
    query = f"SELECT 1 FROM {store.sql.waiters} WHERE {within} LIMIT 1"
    return bool(_run(store, query, _spans(digests)).rows)


def heads(store: Store, digests: Collection[str], most: int = LANES_PER_POLL) -> list[Waiter]:
    """The first waiter in each of a tag's first lanes. Lanes that want it alone sort first."""
    sql = store.sql
    head = _in_order(store, "attempt", "lane", "found", 1)
    lanes = f"({sql.distinct('lane', len(digests), most)}) AS lanes"
    source = (
        f"(SELECT found, ({head}) AS head FROM {lanes} LIMIT {_EVERY}) AS heads "
        f"JOIN {sql.waiters} AS w ON w.attempt = head AND w.lane = found"
    )
    return _select(store, source, _spans(digests))


def first(store: Store, digests: Collection[str], most: int) -> list[Waiter]:
    """Each tag's first waiters, whatever their lanes."""
    of_tag = _in_order(store, "attempt AS head, lane AS found", "tag_key", "%s", most)
    union = " UNION ALL ".join(f"SELECT * FROM ({of_tag}) AS t{n}" for n in range(len(digests)))
    source = (
        f"({union}) AS heads JOIN {store.sql.waiters} AS w ON w.attempt = head AND w.lane = found"
    )
    return _select(store, source, [*digests])


def of_tasks(store: Store, task_ids: Collection[str]) -> list[Waiter]:
    theirs = f"{store.sql.waiters} AS w WHERE task_key IN ({marks(task_ids)})"
    return _select(store, theirs, [*map(keys.digest, task_ids)]) if task_ids else []


def alike(store: Store, new: NewWaiter) -> list[Waiter]:
    """The waiters of this one's task and tags, on any queue, that no worker has fetched."""
    where = f"lane BETWEEN %s AND %s AND broker = %s AND ends_at > {store.sql.now}"
    span = keys.span(new.lane(new.locks[0])[:_KIND_ENDS])
    found = _select(store, f"{store.sql.waiters} AS w WHERE {where}", (*span, new.broker))
    return [waiter for waiter in found if not waiter.claimed]


def routes(store: Store) -> list[str]:
    query = store.sql.distinct("route", 1, _EVERY)
    return [route for (route,) in _run(store, query, ("", keys.LAST_TAG)).rows]


def fetch(store: Store, attempt: str) -> tuple[Waiter, bytes] | None:
    """None if it has gone, or is done and was left behind."""
    done = _is_set(store, keys.DONE, "w.attempt")
    rows = _run(
        store,
        f"SELECT {_columns(store)}, message FROM {store.sql.waiters} AS w "
        f"WHERE attempt = %s AND message IS NOT NULL AND NOT {done}",
        (attempt,),
    ).rows
    return (_parse(rows[0][0]), bytes(rows[0][1])) if rows else None


# Showing.


def page(store: Store, after: tuple[str, str], digests: Collection[str] = ()) -> list[Waiter]:
    """The next rows, of any tag or of these, of tasks that are still to run."""
    sql = store.sql
    where = (
        f"attempt >= %s AND (attempt > %s OR lane > %s) AND (ends_at > {sql.now}) <> ({_STANDBY}) "
        f"AND NOT {_is_set(store, keys.DONE, 'w.attempt')}"
    )
    if digests:
        where += f" AND ({' OR '.join(['lane BETWEEN %s AND %s'] * len(digests))})"
    source = f"{sql.waiters} AS w WHERE {where} ORDER BY attempt, lane LIMIT {PAGE}"
    return _select(store, source, (after[0], *after, *_spans(digests)))


def read(store: Store, attempts: Sequence[str]) -> list[Waiter]:
    """The rows of those that are still to run."""
    where = f"ends_at > {store.sql.now} AND NOT {_is_set(store, keys.DONE, 'w.attempt')}"
    source = f"{store.sql.waiters} AS w WHERE {where} AND attempt IN"
    return [w for b in batches(attempts) for w in _select(store, f"{source} ({marks(b)})", b)]


def _in_order(store: Store, columns: str, key: str, value: str, most: int) -> str:
    """A waiter that a worker has claimed is passed over, unless it is ordered."""
    return (
        f"SELECT {columns} FROM {store.sql.waiters} AS h WHERE h.{key} = {value} "
        f"AND h.ends_at - {store.sql.now} > 0 "  # spelled so that no planner uses its index
        f"AND (h.policy = 'ordered' OR NOT {_is_set(store, keys.CLAIM, 'h.attempt')}) "
        # Unless the order names the key too, MySQL sorts all that have it.
        f"ORDER BY h.{key}, h.priority, h.since, h.sent_at, h.attempt LIMIT {most}"
    )


def _ended(store: Store, brokers: Collection[str], most: int) -> str:
    return (
        f"SELECT attempt FROM {store.sql.waiters} AS w WHERE ends_at <= {store.sql.now} "
        f"AND broker IN ({marks(brokers)}) AND NOT {_is_set(store, keys.CLAIM, 'w.attempt')} "
        f"ORDER BY ends_at LIMIT {most}"
    )


def _is_set(store: Store, prefix: str, column: str, state: str = "") -> str:
    key = store.sql.concat(f"'{prefix}'", column)
    taken = f"SELECT 1 FROM {store.sql.table} WHERE lock_key = {key} AND {state or store.sql.taken}"
    return f"(COALESCE(({taken}), 0) = 1)"  # planners may turn EXISTS into a scan of the table


def _columns(store: Store) -> str:
    sql = store.sql
    key = sql.concat(f"'{keys.NEWEST}'", "w.series")
    flags = (
        _is_set(store, keys.CLAIM, "w.attempt"),
        _is_set(store, keys.ROUTE, "w.route"),
        f"(SELECT token FROM {sql.table} WHERE lock_key = {key}) > w.sent_at",
        _is_set(store, keys.CLAIM, "w.attempt", f"ttl > 0 AND NOT {sql.running}"),
    )
    stored = (f"w.{name}" for name in Waiter._fields[:-5])
    return sql.joined(*stored, sql.now, *(f"CASE WHEN {flag} THEN 1 ELSE 0 END" for flag in flags))


def _select(store: Store, source: str, parameters: Sequence[Any]) -> list[Waiter]:
    lines = _run(store, f"SELECT {_columns(store)} FROM {source}", parameters).rows
    return [_parse(line) for (line,) in lines]


def _parse(line: str) -> Waiter:
    fields: list[Any] = line.split("\t")
    if "\\" in line:
        fields[4:8] = map(unescape, fields[4:8])
    fields[11:] = map(int, fields[11:])
    return Waiter._make(fields)


def _attempts(store: Store, where: str, parameters: Sequence[Any] = ()) -> list[str]:
    query = f"SELECT attempt FROM {store.sql.waiters} WHERE {where}"
    return sorted({attempt for (attempt,) in _run(store, query, parameters).rows})


def _update(store: Store, changes: str, values: list[Any], attempts: Sequence[str]) -> None:
    for batch in batches(sorted(set(attempts))):
        update = f"UPDATE {store.sql.waiters} SET {changes} WHERE attempt IN ({marks(batch)})"
        _run(store, update, [*values, *batch])


def _spell(locks: Sequence[Lock]) -> str:
    return ",".join(f"{lock.key} {0 if lock.shared else lock.limit}" for lock in locks)


def _spans(prefixes: Collection[str]) -> list[str]:
    return [bound for prefix in prefixes for bound in keys.span(prefix)]


def _run(store: Store, sql: str, parameters: Sequence[Any] = ()) -> "Reply":
    connections = store.connections
    return connections.execute(sql, parameters, table=connections.database.waiters_table)
