"""Turns an entry of ``DATABASES`` into the URL and engine options of the locks' own connections."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.sqlite3.creation import DatabaseCreation
from sqlalchemy import URL

from ..errors import ConfigurationError
from . import testing

Source = tuple[URL, dict[str, Any]]  # with the driver's own arguments

_IN_MEMORY = URL.create("sqlite")
# Django's own options, those that change what a statement returns, and the timeouts: a lease's
# timetable depends on ours.
_NOT_FOR_LOCKS = {
    *("isolation_level", "pool", "server_side_binding"),
    *("autocommit", "client_flag", "conv", "cursorclass", "use_unicode"),
    *("cursor_factory", "prepare_threshold", "row_factory"),
    *("connect_timeout", "read_timeout", "write_timeout"),
}


def connection_named(alias: object) -> Any:
    alias = alias or DEFAULT_DB_ALIAS
    if not isinstance(alias, str) or alias not in connections:
        known = ", ".join(map(repr, connections))
        raise ConfigurationError(
            f"CELERY_DBLOCK_DATABASE is {alias!r}, which is not in DATABASES; choose from {known}"
        )
    return connections[alias]


def lock_settings(alias: object, engine_options: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of ``Settings``. Read at each use, since the test runner renames the database."""
    connection = connection_named(alias)
    url, arguments = source_of(connection)
    options = {**engine_options}
    options["connect_args"] = {**arguments, **options.get("connect_args", {})}
    if not testing.is_running():
        options["pool_events"] = [*options.get("pool_events", ()), (testing.refuse, "connect")]
    elif testing.needs_stand_in(connection):
        return {"url": _IN_MEMORY, "engine_options": {}, "create_table": True}
    else:
        testing.disconnect_before_drop(connection.creation.__class__)
    return {"url": url, "engine_options": options}


def source_of(connection: Any) -> Source:
    given = connection.settings_dict
    options = {name: v for name, v in given["OPTIONS"].items() if name not in _NOT_FOR_LOCKS}
    if connection.vendor == "sqlite":
        return _sqlite(given["NAME"]), {}
    if connection.vendor == "postgresql":
        return _postgresql(connection.Database.__name__, given, options)
    if connection.vendor == "mysql":
        return _mysql(connection.Database.__name__, given, options)
    raise ConfigurationError(
        f"DATABASES[{connection.alias!r}] uses {given['ENGINE']}, which cannot hold locks; set "
        "CELERY_DBLOCK_DATABASE or CELERY_DBLOCK_URL to PostgreSQL, MySQL, MariaDB or SQLite"
    )


def _sqlite(name: Any) -> URL:
    if not name or DatabaseCreation.is_in_memory_db(name):
        return _IN_MEMORY
    if not str(name).startswith("file:"):
        return URL.create("sqlite", database=str(name))
    path, _, query = str(name).partition("?")
    return URL.create("sqlite", database=path, query={**dict(parse_qsl(query)), "uri": "true"})


def _postgresql(driver: str, given: Mapping[str, Any], options: dict[str, Any]) -> Source:
    for name in ("USER", "PASSWORD", "HOST", "PORT"):
        if given[name]:
            options[name.lower()] = given[name]
    if role := options.pop("assume_role", None):
        escaped = re.sub(r"([\s\\])", r"\\\1", role)
        options["options"] = f"{options.get('options', '')} -c role={escaped}".lstrip()
    return _url(f"postgresql+{driver}", options.pop("dbname", given["NAME"]), options), options


def _mysql(driver: str, given: Mapping[str, Any], options: dict[str, Any]) -> Source:
    host = "unix_socket" if given["HOST"].startswith("/") else "host"
    names = {"user": "USER", "password": "PASSWORD", host: "HOST", "port": "PORT"}
    options = {name: given[key] for name, key in names.items() if given[key]} | options
    database = options.pop("database", None) or options.pop("db", None) or given["NAME"]
    if not database and "read_default_file" in options:
        database = _database_in(options["read_default_file"], options.get("read_default_group"))
    if not database:
        raise ConfigurationError("the MySQL entry of DATABASES needs a NAME")
    # After pymysql.install_as_MySQLdb(), Django's driver has PyMySQL's name.
    return _url("mysql+mysqldb" if driver == "MySQLdb" else "mysql", database, options), options


def _database_in(path: str, group: str | None) -> str | None:
    from pymysql.optionfile import Parser

    parser = Parser(strict=False)
    parser.read(os.path.expanduser(path))
    found = [name for name in (group, "client") if name and parser.has_option(name, "database")]
    return parser.get(found[0], "database") if found else None


def _url(scheme: str, database: str | None, options: dict[str, Any]) -> URL:
    """Moves the address and the login out of ``options``. A list of ports stays there."""
    port = int(options.pop("port")) if str(options.get("port")).isdecimal() else None
    user, password, host = (options.pop(name, None) for name in ("user", "password", "host"))
    return URL.create(scheme, user, password, host, port, database or None)
