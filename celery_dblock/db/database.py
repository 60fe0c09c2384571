"""One lock table in one database: how to connect to it. Creating this connects to nothing."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from sqlalchemy import URL, Engine, MetaData, Table, create_engine, event
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.schema import CreateTable

from ..errors import ConfigurationError, DBLockError, StoreUnavailable
from ..values import DEFAULT_TTL
from . import urls
from .dialects import DIALECTS
from .presence import Presence
from .servers import SERVERS
from .tables import define_tables
from .watchdog import Watchdog

_PASSWORD_OPTIONS = ("password", "passwd", "sslpassword", "ssl_key_password")
# psycopg would prepare any frequent statement, and a plan made for an empty table would stay.
_ONLY_WHEN_ASKED = 2**62

# Set while one of our own connections is being made.
_opener: ContextVar[Callable[..., Any] | None] = ContextVar("opener", default=None)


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
        self.driver_errors = (self.engine.dialect.loaded_dbapi.Error, DBAPIError)
        self.needs_watchdog = self.server.needs_watchdog
        self.can_prepare = self.engine.driver == "psycopg"
        self.presence: defaultdict[Table, Presence] = defaultdict(Presence)
        # How long a holder may work on after its row has vanished, as far as this process knows.
        self.longest_ttl = DEFAULT_TTL
        self._passwords: deque[str] = deque(maxlen=32)
        if _on_do_connect not in _listeners(self.engine.dialect):
            event.listen(self.engine, "do_connect", _on_do_connect)

    def expect_ttl(self, ttl: float) -> None:
        self.longest_ttl = max(self.longest_ttl, ttl)

    def ddl(self, table: Table) -> str:
        statement = CreateTable(table, if_not_exists=True)
        return str(statement.compile(dialect=self.engine.dialect)).strip()

    def connect(self, watchdog: Watchdog) -> Any:
        """A new driver connection, in autocommit, that the engine's own pool never sees.

        Raises one of ``driver_errors``, or a ``DBLockError``.
        """
        connection: Any = None
        has_timeouts = False

        def open_with_timeouts(*arguments: Any) -> Any:
            nonlocal has_timeouts
            has_timeouts = True
            return self._open(*arguments)

        def watch(opened: Any, _record: Any) -> None:
            nonlocal connection
            connection = opened
            # A creator, or a listener ahead of ours, makes connections without our timeouts.
            self.needs_watchdog |= not has_timeouts and self.server.is_remote
            if self.needs_watchdog:
                watchdog.watch(opened)

        reset = _opener.set(open_with_timeouts)
        try:
            pool = self.engine.pool.recreate()
            event.listen(pool, "connect", watch, insert=True)  # ahead of SQLAlchemy's own queries
            pool.connect().detach()
            connection.rollback()
            self.engine.dialect.set_isolation_level(connection, "AUTOCOMMIT")
            for statement in self.server.session_setup:
                connection.cursor().execute(statement)
            self.dialect.learn(connection)
            if self.can_prepare and _is_behind_a_pooler(connection):
                connection.prepare_threshold = None  # the pooler may lose prepared statements
            return connection
        except Exception as error:
            with suppress(Exception):
                connection.close()
            if isinstance(error, (DBLockError, *self.driver_errors)):
                raise
            failure = self.explain(f"connecting raised {type(error).__name__}", error)
        finally:
            watchdog.forget(connection)
            _opener.reset(reset)
        raise StoreUnavailable(failure)  # out here, it keeps no context that shows a password

    def explain(self, problem: str, error: Exception) -> str:
        cause = str(error)
        for password in (self.engine.url.password, *self._passwords.copy()):
            if password and len(password) > 3:  # a shorter one would blot out ordinary words
                cause = cause.replace(password, "***")
        return f"{self.place}: {problem}: {' '.join(cause.split()) or type(error).__name__}"

    def _open(self, dialect: Any, record: Any, args: list[Any], given: dict[str, Any]) -> Any:
        """Works on copies: SQLAlchemy 2.0 shares the originals with the owner's connections."""
        args, options = list(args), {**self.server.connect_args, **given}
        if self.can_prepare:
            options.setdefault("prepare_threshold", _ONLY_WHEN_ASKED)
        if not self.server.is_remote:
            options["check_same_thread"] = False  # threads share connections, one at a time
        if callable(options.get("password")):
            options["password"] = options["password"]()
        listeners = _listeners(dialect)
        try:
            for listener in listeners[listeners.index(_on_do_connect) + 1 :]:
                if (connection := listener(dialect, record, args, options)) is not None:
                    return connection
        finally:
            self._passwords.extend(str(options[n]) for n in _PASSWORD_OPTIONS if options.get(n))
        if self.engine.driver == "pymysql":
            _require_known_charset(options.get("charset"))
        try:
            return dialect.connect(*args, **options)
        except (UnicodeDecodeError, ConnectionError, TimeoutError):
            raise  # a garbled or broken greeting
        except (TypeError, ValueError, OSError) as error:
            failure = self.explain("the driver rejects the connection options", error)
        raise ConfigurationError(failure)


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


def _listeners(dialect: Any) -> list[Any]:
    return list(dialect.dispatch.do_connect)


def _on_do_connect(*arguments: Any) -> Any:
    """Leaves alone the connections that the engine's owner makes."""
    opener = _opener.get()
    _opener.set(None)  # a password function or a listener may connect elsewhere
    return opener(*arguments) if opener else None


def _is_behind_a_pooler(connection: Any) -> bool:
    """A pooler greets its client with a made-up process id."""
    (pid,) = connection.execute("SELECT pg_backend_pid()", prepare=False).fetchone()
    return bool(pid != connection.info.backend_pid)


def _require_known_charset(name: object) -> None:
    """PyMySQL's own error does not say what is wrong."""
    from pymysql.charset import charset_by_name

    if name and not charset_by_name(str(name)):
        raise ConfigurationError(f"the charset {name!r} is unknown; write utf8mb4, or leave it out")
