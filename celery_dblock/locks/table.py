"""The lock table. Users have it stored: a change needs a tested migration."""

import re

from sqlalchemy import BigInteger, Column, MetaData, SmallInteger, String, Table, Text

from .errors import ConfigurationError
from .values import DEFAULT_TABLE

_NAME = re.compile(r"(?:([\w-]{1,63})\.)?([\w-]{1,63})", re.ASCII)


def lock_table(name: str, metadata: MetaData) -> Table:
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if not match:
        raise ConfigurationError(
            f"the table name must be 'name' or 'schema.name', each up to 63 letters, digits, "
            f"'_' and '-'; got {name!r}"
        )
    # Ranges of keys must sort bytewise.
    key_type = String(80).with_variant(String(80, collation="C"), "postgresql")
    return Table(
        match[2],
        metadata,
        Column("lock_key", key_type, primary_key=True),
        Column("owner", String(32), nullable=False),
        Column("tag", Text, nullable=False),
        Column("host", Text, nullable=False),
        Column("task_id", Text, nullable=False),
        Column("task_name", Text, nullable=False),
        Column("token", BigInteger, nullable=False),
        Column("pid", BigInteger, nullable=False),
        Column("ttl", BigInteger, nullable=False),
        Column("finishing", SmallInteger, nullable=False),
        Column("acquired_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        Column("held_until", BigInteger, nullable=False),
        schema=match[1],
        mysql_engine="InnoDB",
        mysql_charset="ascii",
        mysql_collate="ascii_bin",
        mariadb_engine="InnoDB",
        mariadb_charset="ascii",
        mariadb_collate="ascii_bin",
    )


metadata = MetaData()
lock_table(DEFAULT_TABLE, metadata)
