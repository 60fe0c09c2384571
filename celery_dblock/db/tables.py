"""The two tables. Users have them stored: a change needs a tested migration."""

import re
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    LargeBinary,
    MetaData,
    SmallInteger,
    String,
    Table,
    Text,
    UniqueConstraint,
)
from sqlalchemy.dialects.mysql import MEDIUMBLOB

from ..errors import ConfigurationError
from ..values import DEFAULT_TABLE
from . import keys

_LONGEST_NAME = 63
_NAME = re.compile(r"(?:([\w-]{1,63})\.)?([\w-]{1,63})", re.ASCII)
_RANK = ("priority", "since", "sent_at", "attempt")
_OPTIONS: dict[str, Any] = {
    f"{server}_{option}": value
    for server in ("mysql", "mariadb")
    for option, value in {"engine": "InnoDB", "charset": "ascii", "collate": "ascii_bin"}.items()
}


def define_tables(name: str, metadata: MetaData) -> tuple[Table, Table]:
    """The lock table, and the table of its waiters."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if not match:
        raise ConfigurationError(
            f"the table name must be 'name' or 'schema.name', each up to 63 letters, digits, "
            f"'_' and '-'; got {name!r}"
        )
    schema, name = match.groups()
    locks = Table(
        name,
        metadata,
        Column("lock_key", _key(80), primary_key=True),
        *_required(String(32), "owner"),
        *_required(Text, "tag", "host", "task_id", "task_name"),
        *_required(BigInteger, "token", "pid", "ttl"),
        *_required(SmallInteger, "finishing"),
        *_required(BigInteger, "acquired_at", "expires_at", "held_until"),
        schema=schema,
        **_OPTIONS,
    )
    waiters = Table(
        _waiters_name(name),
        metadata,
        Column("attempt", _key(32), primary_key=True),
        Column("lane", _key(57), primary_key=True),
        *_required(_key(32), "tag_key", "route", "broker", "task_key", "series"),
        *_required(Text, "tag", "task_id", "task_name", "queue", "policy", "locks", "stamps"),
        *_required(SmallInteger, "priority", "resumes"),
        *_required(BigInteger, "since", "sent_at", "due_at", "ends_at"),
        *_required(Text, "ending"),
        Column("message", LargeBinary().with_variant(MEDIUMBLOB, "mysql", "mariadb")),
        # The indexes are constraints, so that one statement creates the table whole.
        UniqueConstraint("lane", *_RANK),
        UniqueConstraint("tag_key", *_RANK, "lane"),
        *(UniqueConstraint(first, "attempt", "lane") for first in ("route", "task_key", "ends_at")),
        schema=schema,
        **_OPTIONS,
    )
    return locks, waiters


def _waiters_name(name: str) -> str:
    whole = f"{name}_waiters"
    return whole if len(whole) <= _LONGEST_NAME else f"{name[:46]}_{keys.digest(name)[:8]}_waiters"


def _key(length: int) -> Any:
    """Ranges of keys must sort bytewise."""
    return String(length).with_variant(String(length, collation="C"), "postgresql")


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


metadata = MetaData()
define_tables(DEFAULT_TABLE, metadata)
