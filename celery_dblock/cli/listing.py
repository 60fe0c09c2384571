"""Rows as an operator reads them."""

import json
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

from wcwidth import wcswidth

from ..db import keys
from ..db.lanes import Waiter
from ..db.records import MICROSECONDS, Row, escape

_HEADINGS = ("TAG", "TASK", "HOLDER", "HELD FOR", "EXPIRES IN")
_WAITER_HEADINGS = ("TAG", "WAITERS", "OLDEST", "NEXT", "STRANDED")
_WIDEST_COLUMN = 80  # a longer cell is shown whole, and shifts only its own line


def as_json(rows: Sequence[Row]) -> str:
    """``LockInfo``'s fields, without the cost of making each one."""
    return json.dumps(
        [
            {
                "tag": row.tag,
                "token": row.token,
                "host": row.host,
                "pid": row.pid,
                "task_id": row.task_id or None,
                "task_name": row.task_name or None,
                "acquired_at": _timestamp(row.acquired_at),
                "expires_at": _timestamp(row.free_at),
            }
            for row in rows
        ],
        check_circular=False,
    )


def as_table(rows: Sequence[Row]) -> str:
    return _table(_HEADINGS, map(_cells, rows)) if rows else ""


def waiters_as_json(rows: Sequence[Waiter]) -> str:
    """``WaiterInfo``'s fields."""
    return json.dumps(
        [
            {
                "tag": row.tag,
                "task_id": row.task_id,
                "task_name": row.task_name,
                "since": _timestamp(row.since),
                "due_at": _timestamp(row.due_at),
                "stranded": row.stranded,
            }
            for row in rows
        ],
        check_circular=False,
    )


def waiters_as_table(rows: Sequence[Waiter]) -> str:
    by_tag = (list(queue) for _, queue in groupby(rows, attrgetter("tag")))
    return _table(_WAITER_HEADINGS, map(_summary, by_tag)) if rows else ""


def _summary(queue: Sequence[Waiter]) -> tuple[str, ...]:
    stranded = [row for row in queue if row.stranded]
    first = next((row for row in queue if not row.stranded), queue[0])
    needs = sorted({f"{row.task_name} on queue {row.queue}" for row in stranded})
    return (
        printable(first.tag),
        str(len(queue)),
        _duration(max(row.now - row.since for row in queue) // MICROSECONDS),
        printable(f"{first.task_name}[{first.task_id}]"),
        printable(f"{len(stranded)}: no worker runs {', '.join(needs)}") if stranded else "-",
    )


def _table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """By hand, because table libraries take many seconds over 100,000 rows."""
    columns = []
    for column in zip(headings, *lines, strict=True):
        widths = [len(cell) if cell.isascii() else wcswidth(cell) for cell in column]
        widest = min(max(widths), _WIDEST_COLUMN)
        columns.append([c + " " * (widest - w) for c, w in zip(column, widths, strict=True)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else escape(letter) for letter in text)


def _cells(row: Row) -> tuple[str, ...]:
    task = f"{row.task_name}[{row.task_id}]" if row.task_id else row.task_name or "-"
    holder = f"{row.host}:{row.pid}"
    if keys.kind_of(row.key) == keys.UNIQUE:
        holder += " (unique)"
    elif not row.running:
        holder += " (cooldown)"
    elif row.reserved:
        holder += " (reserved)"
    elif keys.kind_of(row.key) == keys.SHARE:
        holder += " (shared)"
    return (
        *map(printable, (row.tag, task, holder)),
        _duration((row.now - row.acquired_at) // MICROSECONDS),
        _duration((row.free_at - row.now) // MICROSECONDS),
    )


def _timestamp(microseconds: int) -> str:
    return f"{_second(microseconds // MICROSECONDS)}.{microseconds % MICROSECONDS:06}+00:00"


@lru_cache(maxsize=4096)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


@lru_cache(maxsize=4096)
def _duration(seconds: int) -> str:
    minutes, hours, days = seconds // 60, seconds // 3600, seconds // 86400
    if days > 0:
        return f"{days}d{hours % 24:02}h"
    if hours > 0:
        return f"{hours}h{minutes % 60:02}m"
    return f"{minutes}m{seconds % 60:02}s" if minutes > 0 else f"{seconds}s"
