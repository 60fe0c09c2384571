"""Pins a lease's rows inside the caller's transaction, so that nobody takes them before it ends.

``pin`` knows a connection only as a function that runs SQL. ``fence`` makes one of SQLAlchemy's.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any

from ..errors import ConfigurationError, DBLockError
from .store import Store

if TYPE_CHECKING:
    from .database import Database

# Runs a statement with %s parameters in the caller's transaction, and returns its rows, if any.
Run = Callable[[str, Sequence[str]], Sequence[Any]]
# LeaseManager.call, or None in a process that may not use the lease's manager.
Call = Callable[..., Any] | None


def require_usable(connection_or_session: Any) -> None:
    kind = type(connection_or_session).__name__
    if iscoroutinefunction(getattr(connection_or_session, "rollback", None)):
        raise ConfigurationError(
            f"fence() cannot await an {kind}; write 'await session.run_sync(lease.fence)'"
        )
    if not any(hasattr(connection_or_session, name) for name in ("get_bind", "exec_driver_sql")):
        raise ConfigurationError(
            f"fence() needs an SQLAlchemy Connection or Session on the lock's database, not {kind}"
        )


def fence(
    database: "Database", connection_or_session: Any, keys: Sequence[str], owner: str, call: Call
) -> bool:
    """``pin``, for an SQLAlchemy Connection or Session."""
    from sqlalchemy import text  # SQLAlchemy is slow to import

    is_session = hasattr(connection_or_session, "get_bind")
    connection = connection_or_session.connection() if is_session else connection_or_session

    def run(sql: str, parameters: Sequence[str]) -> Sequence[Any]:
        named = {f"p{index}": value for index, value in enumerate(parameters)}
        result = connection.execute(text(sql % tuple(f":{name}" for name in named)), named)
        return result.all() if result.returns_rows else []

    try:
        return pin(database, run, connection.connection.driver_connection, keys, owner, call)
    except DBLockError:
        connection_or_session.rollback()  # code that swallows the error must not commit unfenced
        raise


def roll_back(connection_or_session: Any) -> None:
    connection_or_session.rollback()


def pin(
    database: "Database", run: Run, driver: Any, keys: Sequence[str], owner: str, call: Call
) -> bool:
    """Whether the owner holds every row. Unless it does, the caller must roll back.

    ``driver`` is the driver's own connection under ``run``.
    """
    sql, backend = database.dialect, database.engine.dialect.name
    keys = sorted(set(keys))
    owned = _owned(keys)
    held = f"{owned} AND {sql.running}"

    def matches_all(statement: str) -> bool:
        return len(run(statement, [*keys, owner])) == len(keys)

    def require_transaction() -> None:
        # Only after a statement, which is what begins one.
        if not database.server.in_transaction(driver):
            raise ConfigurationError("fence() needs a transaction; this connection autocommits")

    if backend == "sqlite":
        statement = f"UPDATE {sql.table} SET owner = owner WHERE {held} RETURNING 1"
    elif backend == "postgresql":
        statement = f"SELECT 1 FROM {sql.table} WHERE {held} ORDER BY lock_key FOR SHARE"
    else:
        statement = f"SELECT 1 FROM {sql.table}{sql.by_key} WHERE {held} LOCK IN SHARE MODE"
        if _isolates_snapshots(run, driver):
            statement = f"SET STATEMENT innodb_snapshot_isolation = OFF FOR {statement}"
    if backend != "postgresql" or not call or not _keeps_one_snapshot(run):
        found = matches_all(statement)
        require_transaction()
        return found

    # PostgreSQL refuses FOR SHARE on a row that was renewed after the snapshot.
    require_transaction()
    run("SAVEPOINT dblock_fence", ())
    try:
        found = matches_all(statement)
    except Exception as error:
        if not _is_serialization_failure(error):
            raise
        run("ROLLBACK TO SAVEPOINT dblock_fence", ())
        found = False
    run("RELEASE SAVEPOINT dblock_fence", ())
    if found:
        return True
    # FOR KEY SHARE passes over renewals, and still blocks a take, which assigns the key. It returns
    # the snapshot's version of the row, so another connection must say who holds it now.
    try:
        found = matches_all(
            f"SELECT 1 FROM {sql.table} WHERE {owned} ORDER BY lock_key FOR KEY SHARE"
        )
    except Exception as error:
        if not _is_serialization_failure(error) or call(holds_all, keys, owner):
            raise
        return False
    is_held: bool = call(holds_all, keys, owner)
    if is_held and not found:
        raise ConfigurationError(
            "this transaction's snapshot is older than the lease, so fence() cannot see it; "
            "take the lock before the transaction's first statement, and fence on its database"
        )
    return is_held


def _owned(keys: Sequence[str]) -> str:
    return f"lock_key IN ({', '.join(['%s'] * len(keys))}) AND owner = %s"


def holds_all(store: Store, keys: Sequence[str], owner: str) -> bool:
    rows = store.read(keys)
    return sum(row.owner == owner and row.running for row in rows) == len(keys)


def _isolates_snapshots(run: Run, driver: Any) -> bool:
    """Whether MariaDB would refuse to lock a row that was renewed after the snapshot."""
    with suppress(AttributeError):  # a driver that does not tell the version gets the query
        if "mariadb" not in driver.get_server_info().lower():
            return False
    rows = run("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'", ())
    return bool(rows) and rows[0][1] == "ON"


def _keeps_one_snapshot(run: Run) -> bool:
    return run("SHOW transaction_isolation", ())[0][0] in ("repeatable read", "serializable")


def _is_serialization_failure(error: Exception) -> bool:
    cause = error.__cause__ or error  # SQLAlchemy and Django both wrap the driver's error
    return "40001" in (getattr(cause, "sqlstate", None), getattr(cause, "pgcode", None))
