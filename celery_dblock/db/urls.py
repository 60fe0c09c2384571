"""Database URLs as people paste them. No message here repeats the URL: it holds a password."""

import os
import re
from importlib.util import find_spec

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from ..errors import ConfigurationError

# The drivers whose timeouts we know how to set, the preferred one first.
_DRIVERS = {
    "mysql": ("pymysql", "mysqldb"),
    "mariadb": ("pymysql", "mysqldb"),
    "postgresql": ("psycopg", "psycopg2"),
    "sqlite": ("pysqlite",),
}
_FORMS = (
    "mysql://user:password@host:3306/database, postgresql://user:password@host:5432/database "
    "or sqlite:////path/to/locks.db"
)


def normalize(given: object) -> URL:
    if not isinstance(given, str | URL):
        raise ConfigurationError(f"the database URL must be text, such as {_FORMS}")
    url = given if isinstance(given, URL) else _parse(given.strip().removeprefix("db+"))
    backend, _, driver = url.drivername.lower().partition("+")
    backend = {"postgres": "postgresql", "sqlite3": "sqlite"}.get(backend, backend)
    if backend not in _DRIVERS:
        raise ConfigurationError(f"{backend}:// cannot hold locks; write {_FORMS}")
    if not driver:
        only_psycopg2 = backend == "postgresql" and not find_spec("psycopg")
        driver = "psycopg2" if only_psycopg2 and find_spec("psycopg2") else _DRIVERS[backend][0]
    url = url.set(drivername=f"{backend}+{driver}")
    require_known_driver(backend, driver)
    if backend == "sqlite":
        if url.host:
            raise ConfigurationError(
                "an SQLite URL has three slashes before the path: sqlite:///relative.db "
                "or sqlite:////absolute/path.db"
            )
        if url.database and not is_in_memory(url) and "uri" not in url.query:
            # A later change of directory must not mean another file.
            return url.set(database=os.path.abspath(os.path.expanduser(url.database)))
    elif backend != "postgresql" and not url.database:
        raise ConfigurationError(
            f"the URL names no database; write {backend}://user:password@host:3306/database"
        )
    return url


def require_known_driver(backend: str, driver: str) -> None:
    if backend not in _DRIVERS:
        raise ConfigurationError(f"{backend} cannot hold locks; write {_FORMS}")
    if driver not in _DRIVERS[backend]:
        forms = " or ".join(f"{backend}+{known}://" for known in _DRIVERS[backend])
        raise ConfigurationError(f"the {driver} driver is not supported; write {forms}")


def is_in_memory(url: URL) -> bool:
    return url.get_backend_name() == "sqlite" and (
        not url.database or ":memory:" in url.database or url.query.get("mode") == "memory"
    )


def describe(url: URL) -> str:
    """Where the database is. The query is left out, since it can carry a password too."""
    return URL.create(
        url.get_backend_name(), host=url.host, port=url.port, database=url.database
    ).render_as_string()


def _parse(text: str) -> URL:
    url = _try_parse(text)
    if url and url.drivername.startswith("sqlite"):
        return url
    # A bare "@" in the password ends it early. The last "@" is the real end, unless in a query.
    match = re.fullmatch(r"(.*?://[^:]*:)(.*@.*)(@.*)", text)
    if match and not (url and url.database and re.search(r"/.*\?\w+=", match[2])):
        url = _try_parse(match[1] + match[2].replace("@", "%40") + match[3])
    if not url:
        raise ConfigurationError(f"the database URL cannot be read; write {_FORMS}")
    return url


def _try_parse(text: str) -> URL | None:
    try:
        return make_url(text)
    except (ArgumentError, ValueError):
        return None
