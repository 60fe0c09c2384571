"""The statements that store, end and read waiters."""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from . import keys
from .lanes import EXPIRED, KIND_ENDS, RESEND, RESEND_AS_NEW, REVOKED, NewWaiter, Waiter, spell
from .records import (
    MICROSECONDS,
    escape,
    unescape,
)
from .store import PAGE, Store, batches, marks

if TYPE_CHECKING:
    from .connections import Reply

NEVER = 2**62
_KEEP_ENDED = 86400 * MICROSECONDS  # for a worker of its broker, which must store its state

_STANDBY = f"ending IN ('{RESEND}', '{RESEND_AS_NEW}')"

_TEXTS = ("tag", "task_id", "task_name", "queue")


# Storing.


def add(store: Store, waiters: Sequence[NewWaiter]) -> None:
    """A waiter that is there already keeps its place."""
    now = store.sql.now
    times = f"{now}, COALESCE(%s, {now}), {now} + %s, COALESCE({now} + %s, {NEVER})"
    rows = [
        (
            *(new.attempt, new.lane(lock), new.lane(lock)[: keys.DIGEST_LENGTH]),
            *(new.route, new.broker, keys.digest(new.task_id)),
            *map(escape, (lock.tag, new.task_id, new.task_name, new.queue)),
            *(new.policy, spell(new.locks), " ".join(new.stamps), new.ending, new.priority),
            *(int(new.resumes), new.series, None if index else new.message),
            *(new.sent_at, new.due_in, new.ends_in),
        )
        for new in waiters
        for index, lock in enumerate(new.locks)
    ]
    insert = (
        f"INSERT INTO {store.sql.waiters} (attempt, lane, tag_key, route, broker, task_key, "
        f"{', '.join(_TEXTS)}, policy, locks, stamps, ending, priority, resumes, series, message, "
        f"since, sent_at, due_at, ends_at) VALUES "
    ) + ", ".join([f"({marks(range(18))}, {times})"] * len(rows))
    run(store, store.sql.insert_if_new(insert), [*chain.from_iterable(rows)])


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
    return sum(run(store, f"{delete}({marks(each)})", each).matched for each in batches(attempts))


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
        found += select(store, stamped, [f"%{stamp}%" for stamp in stamps])
    end(store, [w.attempt for w in found if w.ending == EXPIRED], REVOKED)
    end(store, [w.attempt for w in found if w.ending == RESEND], RESEND_AS_NEW)


def remove_standbys(store: Store, task_ids: Sequence[str]) -> None:
    theirs = f"task_key IN ({marks(task_ids)}) AND {_STANDBY}"
    remove(store, _attempts(store, theirs, [*map(keys.digest, task_ids)]))


# Reading.


def of_tasks(store: Store, task_ids: Collection[str]) -> list[Waiter]:
    theirs = f"{store.sql.waiters} AS w WHERE task_key IN ({marks(task_ids)})"
    return select(store, theirs, [*map(keys.digest, task_ids)]) if task_ids else []


def alike(store: Store, new: NewWaiter) -> list[Waiter]:
    """The waiters of this one's task and tags, on any queue, that no worker has fetched."""
    lanes, bounds = in_lanes([new.lane(new.locks[0])[:KIND_ENDS]])
    where = f"{lanes} AND broker = %s AND ends_at > {store.sql.now}"
    found = select(store, f"{store.sql.waiters} AS w WHERE {where}", (*bounds, new.broker))
    return [waiter for waiter in found if not waiter.claimed]


def fetch(store: Store, attempt: str) -> tuple[Waiter, bytes] | None:
    """None if it has gone, or is done and was left behind."""
    done = is_set(store, keys.DONE, "w.attempt")
    rows = run(
        store,
        f"SELECT {_columns(store)}, message FROM {store.sql.waiters} AS w "
        f"WHERE attempt = %s AND message IS NOT NULL AND NOT {done}",
        (attempt,),
    ).rows
    return (_parse(rows[0][0]), bytes(rows[0][1])) if rows else None


def page(store: Store, after: tuple[str, str], digests: Collection[str] = ()) -> list[Waiter]:
    """The next rows, of any tag or of these, of tasks that are still to run."""
    sql = store.sql
    where = (
        f"attempt >= %s AND (attempt > %s OR lane > %s) AND (ends_at > {sql.now}) <> ({_STANDBY}) "
        f"AND NOT {is_set(store, keys.DONE, 'w.attempt')}"
    )
    lanes, bounds = in_lanes(digests)
    if digests:
        where += f" AND {lanes}"
    source = f"{sql.waiters} AS w WHERE {where} ORDER BY attempt, lane LIMIT {PAGE}"
    return select(store, source, (after[0], *after, *bounds))


def read(store: Store, attempts: Sequence[str]) -> list[Waiter]:
    """The rows of those that are still to run."""
    where = f"ends_at > {store.sql.now} AND NOT {is_set(store, keys.DONE, 'w.attempt')}"
    source = f"{store.sql.waiters} AS w WHERE {where} AND attempt IN"
    return [w for b in batches(attempts) for w in select(store, f"{source} ({marks(b)})", b)]


def is_set(store: Store, prefix: str, column: str, state: str = "") -> str:
    key = store.sql.concat(f"'{prefix}'", column)
    taken = f"SELECT 1 FROM {store.sql.table} WHERE lock_key = {key} AND {state or store.sql.taken}"
    return f"(COALESCE(({taken}), 0) = 1)"  # planners may turn EXISTS into a scan of the table


def _columns(store: Store) -> str:
    sql = store.sql
    key = sql.concat(f"'{keys.NEWEST}'", "w.series")
    flags = (
        is_set(store, keys.CLAIM, "w.attempt"),
        is_set(store, keys.ROUTE, "w.route"),
        f"(SELECT token FROM {sql.table} WHERE lock_key = {key}) > w.sent_at",
        is_set(store, keys.CLAIM, "w.attempt", f"ttl > 0 AND NOT {sql.running}"),
    )
    stored = (f"w.{name}" for name in Waiter._fields[:-5])
    return sql.joined(*stored, sql.now, *(f"CASE WHEN {flag} THEN 1 ELSE 0 END" for flag in flags))


def select(store: Store, source: str, parameters: Sequence[Any]) -> list[Waiter]:
    lines = run(store, f"SELECT {_columns(store)} FROM {source}", parameters).rows
    return [_parse(line) for (line,) in lines]


def _parse(line: str) -> Waiter:
    fields: list[Any] = line.split("\t")
    if "\\" in line:
        fields[4:8] = map(unescape, fields[4:8])
    fields[11:] = map(int, fields[11:])
    return Waiter._make(fields)


def _attempts(store: Store, where: str, parameters: Sequence[Any] = ()) -> list[str]:
    query = f"SELECT attempt FROM {store.sql.waiters} WHERE {where}"
    return sorted({attempt for (attempt,) in run(store, query, parameters).rows})


def _update(store: Store, changes: str, values: list[Any], attempts: Sequence[str]) -> None:
    for batch in batches(sorted(set(attempts))):
        update = f"UPDATE {store.sql.waiters} SET {changes} WHERE attempt IN ({marks(batch)})"
        run(store, update, [*values, *batch])


def in_lanes(prefixes: Collection[str]) -> tuple[str, list[str]]:
    """A condition and its parameters, for the lanes whose keys start with any of these."""
    return f"({' OR '.join(['lane BETWEEN %s AND %s'] * len(prefixes))})", keys.spans(prefixes)


def is_live(store: Store) -> str:
    return f"ends_at - {store.sql.now} > 0"  # spelled so that no planner uses that column's index


def run(store: Store, sql: str, parameters: Sequence[Any] = ()) -> "Reply":
    connections = store.connections
    return connections.execute(sql, parameters, table=connections.database.waiters_table)
