"""Tries a database the way that workers use it."""

import os
from collections.abc import Iterator
from statistics import median
from time import perf_counter
from typing import Literal, NamedTuple

from ..db import keys
from ..db.store import Store
from ..errors import ConfigurationError
from ..locks.acquirer import Acquirer
from ..locks.locker import LockerOn


class Finding(NamedTuple):
    level: Literal["ok", "warning"]
    text: str


def diagnose(acquirer: Acquirer) -> Iterator[Finding]:
    """Raises at the first thing that would keep a worker from locking."""
    ask, database = acquirer.manager.call, acquirer.database
    ask(_first_value, "SELECT 1")
    version = ".".join(map(str, database.engine.dialect.server_version_info or ()))
    yield Finding("ok", f"connected to {database.place} (version {version})")

    times = []
    for _ in range(9):
        began = perf_counter()
        ask(_first_value, "SELECT 1")
        times.append(perf_counter() - began)
    yield Finding("ok", f"a round trip takes {median(times) * 1000:.2f} ms")

    if database.engine.dialect.name == "sqlite":
        yield Finding("warning", "SQLite locks only the workers of one host")
    for query, safe, meaning in database.server.unsafe_settings:
        value = ask(_first_value, query)
        if value is not None and value not in safe:
            yield Finding("warning", meaning.format(value))

    tag = f"celery_dblock.check:{os.urandom(8).hex()}"
    with LockerOn(acquirer).hold(tag):
        yield Finding("ok", f"the table {database.table.fullname} takes locks")
        if not ask(Store.holders, [keys.digest(tag)]):
            raise ConfigurationError("a lock that was just taken cannot be read back")
    ask(_delete, keys.make(tag, keys.LOCK, 0))
    yield Finding("ok", "the user may select, insert, update and delete")


def _first_value(store: Store, query: str) -> str | None:
    """The last column, since SHOW VARIABLES puts the name first."""
    rows = store.connections.execute(query).rows
    return str(rows[0][-1]) if rows else None


def _delete(store: Store, key: str) -> None:
    store.connections.execute(store.sql.delete("lock_key = %s"), (key,))
