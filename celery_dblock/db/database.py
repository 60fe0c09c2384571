"""One lock table in one database: how to connect to it. Creating this connects to nothing."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from sqlalchemy import URL, Connection, Engine, MetaData, Table, create_engine, event, text
from sqlalchemy.exc import ArgumentError
from sqlalchemy.schema import CreateTable

from ..errors import ConfigurationError
from . import urls
from .dialects import DIALECTS
from .records import Grant
from .servers import SERVERS
from .tables import define_tables

_our_connect_args: ContextVar[dict[str, Any] | None] = ContextVar("connect_args", default=None)


class Database:
    def __init__(
        self,
        source: str | URL | Engine,
        table: str,
        create_table: bool,
        engine_options: Mapping[str, Any],
    ) -> None:
        self.engine = _engine(source, engine_options)
        self.create_table = create_table
        self.table, self.waiters_table = define_tables(table, MetaData())
        self.server = SERVERS[self.engine.dialect.name]()
        quote = self.engine.dialect.identifier_preparer.format_table
        self.dialect = DIALECTS[self.engine.dialect.name](
            quote(self.table), quote(self.waiters_table)
        )
        self.place = urls.describe(self.engine.url)
        self.in_memory = urls.is_in_memory(self.engine.url)
        if not event.contains(self.engine, "do_connect", _connect_with_timeouts):
            event.listen(self.engine, "do_connect", _connect_with_timeouts)

    def ddl(self, table: Table) -> str:
        statement = CreateTable(table, if_not_exists=True)
        return str(statement.compile(dialect=self.engine.dialect)).strip()

    def connect(self) -> Any:
        """A new driver connection, in autocommit, that the engine's own pool never sees."""
        arguments = dict(self.server.connect_args)
        if self.engine.driver == "psycopg":
            arguments["prepare_threshold"] = None  # PgBouncer loses prepared statements
        reset = _our_connect_args.set(arguments)
        try:
            pooled = self.engine.pool.recreate().connect()
        except (TypeError, ValueError, OSError) as error:
            raise ConfigurationError(
                self.explain("the driver rejects the connection options", error)
            ) from None
        finally:
            _our_connect_args.reset(reset)
        connection: Any = pooled.dbapi_connection
        pooled.detach()
        connection.rollback()
        self.engine.dialect.set_isolation_level(connection, "AUTOCOMMIT")
        for statement in self.server.session_setup:
            connection.cursor().execute(statement)
        self.dialect.learn(connection)
        return connection

    def explain(self, problem: str, error: Exception) -> str:
        cause = " ".join(str(error).split()) or type(error).__name__
        password = self.engine.url.password
        if password and len(password) > 3:  # a shorter one would blot out ordinary words
            cause = cause.replace(password, "***")
        return f"{self.place}: {problem}: {cause}"

    def fence(self, connection_or_session: Any, grant: Grant) -> bool:
        """Pin the grant's row inside the caller's transaction, if it is still held."""
        connection = connection_or_session
        if not isinstance(connection, Connection):
            if not hasattr(connection, "get_bind"):
                raise ConfigurationError(
                    "fence() needs an SQLAlchemy Connection or Session on the lock's database, "
                    f"not {type(connection).__name__}"
                )
            connection = connection.connection()
        row_keys = {f"key{index}": key for index, key in enumerate(grant.tokens)}
        names = ", ".join(f":{name}" for name in row_keys)
        held = f"lock_key IN ({names}) AND owner = :owner AND {self.dialect.running}"
        found = connection.execute(
            text(self.dialect.fence(held)), {**row_keys, "owner": grant.owner}
        ).all()
        if not self.server.in_transaction(connection.connection.dbapi_connection):
            raise ConfigurationError("fence() needs a transaction; this connection autocommits")
        return len(found) == len(row_keys)


def _engine(source: str | URL | Engine, options: Mapping[str, Any]) -> Engine:
    if isinstance(source, Engine):
        urls.require_known_driver(source.dialect.name, source.driver)
        if options:
            raise ConfigurationError("engine_options apply to a URL; this Engine is already made")
        if urls.is_in_memory(source.url):
            raise ConfigurationError(
                "locks use connections of their own, which cannot see an Engine's in-memory "
                "SQLite database; use a file"
            )
        return source
    url = urls.normalize(source)
    try:
        return create_engine(url, **options)
    except ImportError as error:
        extra = ", or celery-dblock[postgresql]" if "psycopg" in url.drivername else ""
        raise ConfigurationError(
            f"{url.drivername}:// needs a driver that is missing ({error}); install it{extra}"
        ) from None
    except (TypeError, ValueError, ArgumentError) as error:
        raise ConfigurationError(f"the engine options or URL query are wrong: {error}") from None


def _connect_with_timeouts(dialect: Any, _record: Any, args: Any, given: dict[str, Any]) -> Any:
    """Leaves alone the connections that the engine's owner makes."""
    ours = _our_connect_args.get()
    return dialect.connect(*args, **{**ours, **given}) if ours else None
