"""``lease.fence()`` for a Django connection. It has the same three functions as ``db.fence``."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.db import DatabaseError

from ..db.database import Database
from ..db.fence import Call, holds_all, pin
from ..db.servers import Fault
from ..errors import ConfigurationError, StoreUnavailable
from . import testing


def require_usable(connection: Any) -> None:
    if not testing.own_blocks(connection):
        raise ConfigurationError(
            f"fence() needs a transaction; call it inside transaction.atomic({connection.alias!r})"
        )


def fence(database: Database, connection: Any, keys: Sequence[str], owner: str, call: Call) -> bool:
    try:
        return _fence(database, connection, keys, owner, call)
    except BaseException:
        roll_back(connection)  # code that swallows the error must not commit unfenced
        raise


def roll_back(connection: Any) -> None:
    """Every open ``atomic()`` block rolls back as it ends, and not only the innermost.

    A block that has no savepoint passes its rollback on to the block around it.
    """
    for depth in range(1, testing.own_blocks(connection)):
        connection.savepoint_ids[-depth] = None
    connection.set_rollback(True)


def _fence(
    database: Database, connection: Any, keys: Sequence[str], owner: str, call: Call
) -> bool:
    backend = database.engine.dialect.name
    if call and testing.cannot_pin(connection, backend):
        return bool(call(holds_all, keys, owner))

    def run(sql: str, parameters: Sequence[str]) -> Sequence[Any]:
        with connection.cursor() as cursor:
            cursor.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.description else []

    elsewhere = ConfigurationError(
        f"the connection {connection.alias!r} leads to another database than the lock's, "
        f"{database.place}; fence() works only where the locks are"
    )
    if connection.vendor != backend.replace("mariadb", "mysql"):
        raise elsewhere
    try:
        if pin(database, run, connection.connection, keys, owner, call):
            return True
    except DatabaseError as error:
        cause = error.__cause__
        if isinstance(cause, Exception) and database.server.classify(cause) is Fault.NO_TABLE:
            raise elsewhere from None
        raise
    with suppress(StoreUnavailable):
        if call and call(holds_all, keys, owner):
            raise elsewhere  # which has a lock table of its own
    return False
