"""Tries a database the way that workers use it: from a keeper's process."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from statistics import median
from time import perf_counter
from typing import Any, Literal, NamedTuple

from ..db import keys
from ..db.fence import pin
from ..db.store import Store
from ..db.watchdog import Watchdog
from ..errors import ConfigurationError, RowBlocked
from ..keeper.supervisor import Supervisor
from ..tasks.apps import AppAcquirer
from ..tasks.settings import Settings


class Finding(NamedTuple):
    level: Literal["ok", "warning"]
    text: str


def diagnose(settings: Settings) -> Iterator[Finding]:
    """Raises at the first thing that would keep a worker from locking."""
    acquirer = AppAcquirer(None, settings)
    if acquirer.database.in_memory or os.name != "posix":  # a worker has no keeper either
        yield from _findings(acquirer)
        return
    supervisor = Supervisor(
        acquirer.database.engine.url,
        settings.table,
        settings.create_table,
        settings.engine_options,
        on_relay=lambda _: None,
    )
    try:
        acquirer.use_keeper(supervisor.address)
        yield from _findings(acquirer)
    finally:
        supervisor.retire()
        supervisor.stop()


def _findings(acquirer: AppAcquirer) -> Iterator[Finding]:
    call, database = acquirer.manager.call, acquirer.database
    yield Finding("ok", f"connected to {database.place} (version {call(_version)})")
    yield Finding("ok", f"a round trip takes {call(_round_trip) * 1000:.2f} ms")

    if not database.server.is_remote:
        yield Finding("warning", "SQLite locks only the workers of one host")
    for query, safe, meaning in database.server.unsafe_settings:
        value = call(_first_value, query)
        if value is not None and value not in safe:
            yield Finding("warning", meaning.format(value))

    tag = f"celery_dblock.check:{os.urandom(8).hex()}"
    key = keys.make(tag, keys.LOCK, 0)
    with acquirer.locker.hold(tag, ttl=600):  # no renewal comes between the tests
        yield Finding("ok", f"the table {database.table.fullname} takes locks")
        holders = call(Store.holders, [keys.digest(tag)])
        if not holders:
            raise ConfigurationError("a lock that was just taken cannot be read back")
        if database.server.is_remote:
            yield from call(_try_fence, key, holders[0].owner)
    call(_delete, key)
    yield Finding("ok", "the user may select, insert, update and delete")


def _version(store: Store) -> str:
    store.connections.greet()
    return ".".join(map(str, store.connections.database.engine.dialect.server_version_info or ()))


def _round_trip(store: Store) -> float:
    times = []
    for _ in range(9):
        began = perf_counter()
        store.connections.execute("SELECT 1")
        times.append(perf_counter() - began)
    return median(times)


def _first_value(store: Store, query: str) -> str | None:
    """The last column, since SHOW VARIABLES puts the name first."""
    rows = store.connections.execute(query).rows
    return str(rows[0][-1]) if rows else None


def _try_fence(store: Store, key: str, owner: str) -> list[Finding]:
    """Tests the behaviour, since some servers and table engines accept the SQL and ignore it."""
    database = store.connections.database

    def touches_row(*, wait: bool) -> bool | None:
        """None if the statement waited for the row."""
        touch = store.sql.update("expires_at = expires_at + 1", "lock_key = %s", wait=wait)
        try:
            return bool(store.connections.execute(touch, (key,)).matched)
        except RowBlocked:
            return None

    with closing(database.connect(Watchdog())) as connection:

        def run(sql: str, parameters: Sequence[str]) -> Sequence[Any]:
            cursor = connection.cursor()
            cursor.execute(sql, parameters)
            return cursor.fetchall() if cursor.description else []

        database.engine.dialect.set_isolation_level(connection, "READ COMMITTED")
        fences = pin(database, run, connection, [key], owner, None) and not touches_row(wait=True)
        try:
            skips = touches_row(wait=False) is False
        except ConfigurationError:  # a syntax error, on a server that is too old
            skips = False
        connection.rollback()
    return [
        Finding("ok", "a fence keeps its row from changing")
        if fences
        else Finding("warning", "a fenced row can still be changed: fence() does not hold here"),
        Finding("ok", "SKIP LOCKED passes over a fenced row")
        if skips
        else Finding("warning", "SKIP LOCKED does not hold here: renewals can stall or fail"),
    ]


def _delete(store: Store, key: str) -> None:
    store.connections.execute(store.sql.delete("lock_key = %s"), (key,))
