"""What is asked of the store, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from threading import Thread
from time import monotonic
from typing import Literal, NamedTuple

# A lease's timetable, in fractions of its ttl from the sending of its last good renewal.
# RENEW_AFTER plus an outage of two thirds, plus one timeout, must stay under GIVE_UP_AFTER;
# that plus STOP_GRACE must stay under 1, when others may take the row.
RENEW_AFTER = 1 / 10
GIVE_UP_AFTER = 7 / 8
STOP_GRACE = 1 / 12

# No wait for the network outlasts this many seconds. A wait for a locked row ends after one,
# so that the server always gives a statement up before its client does.
TIMEOUT = 4

MICROSECONDS = 1_000_000

Displaces = Literal["nobody", "own_cooldown", "own_task", "anybody"]


class LockRequest(NamedTuple):
    """One attempt to take a row. Repeating it, with the same owner, is harmless."""

    key: str
    tag: str
    owner: str
    ttl: float
    pid: int
    task_id: str = ""
    task_name: str = ""
    limit: int = 1
    min_hold: float = 0
    displaces: Displaces = "nobody"
    renew: bool = True
    stops_holder: bool = False


@dataclass(slots=True, eq=False)
class Grant:
    """A row that was taken. Times are on the monotonic clock, which a host's processes share."""

    key: str
    owner: str
    token: int
    ttl: float
    pid: int
    renewed_at: float
    renew: bool = True
    stops_holder: bool = False
    lost: bool = False
    release_alone: bool = False  # it has a cooldown to keep, or a fence that may block
    # These mean something in one process only.
    known_since: float = field(default_factory=monotonic)
    on_lost: Callable[[], None] | None = None
    thread: Thread | None = None

    @property
    def deadline(self) -> float:
        return self.renewed_at + self.ttl * (GIVE_UP_AFTER if self.renew else 1)

    def __reduce__(self) -> tuple[object, ...]:
        return Grant, (
            *(self.key, self.owner, self.token, self.ttl, self.pid),
            *(self.renewed_at, self.renew, self.stops_holder, self.lost, self.release_alone),
        )


@dataclass(frozen=True, slots=True)
class LockInfo:
    """A live lock. Times are the database's, in UTC."""

    tag: str
    token: int
    host: str
    pid: int
    task_id: str | None
    task_name: str | None
    acquired_at: datetime
    expires_at: datetime


class Row(NamedTuple):
    """A stored row as it was at ``now``. Times are microseconds on the database's clock."""

    key: str
    owner: str
    tag: str
    host: str
    task_id: str
    task_name: str
    token: int
    pid: int
    ttl: int
    finishing: int
    acquired_at: int
    expires_at: int
    held_until: int
    now: int

    @property
    def running(self) -> bool:
        """A release zeroes the ttl. Its time proves nothing: the reader's ``now`` may be older."""
        return self.ttl > 0 and self.expires_at > self.now

    @property
    def taken(self) -> bool:
        """Running, or cooling down."""
        return self.running or self.held_until > max(self.now, self.acquired_at)

    @property
    def free_at(self) -> int:
        return max(self.expires_at, self.held_until)

    @property
    def age(self) -> float:
        return (self.now - self.acquired_at) / MICROSECONDS

    @property
    def cooldown_left(self) -> float:
        return max(0, self.held_until - self.now) / MICROSECONDS

    def info(self) -> LockInfo:
        return LockInfo(
            self.tag,
            self.token,
            self.host,
            self.pid,
            self.task_id or None,
            self.task_name or None,
            datetime.fromtimestamp(self.acquired_at / MICROSECONDS, timezone.utc),
            datetime.fromtimestamp(self.free_at / MICROSECONDS, timezone.utc),
        )


Holders = list[Row]


def describe_refusal(tag: str, holders: Holders) -> str:
    first = holders[0]
    who = f"{escape(first.host)}:{first.pid}"
    if first.task_name:
        who = f"{escape(first.task_name)}[{escape(first.task_id)}] on {who}"
    if len(holders) > 1:
        who += f" and {len(holders) - 1} more"
    if first.running:
        return f"{tag!r} is held by {who}"
    return f"{tag!r} is cooling down for {first.cooldown_left:.1f} s after {who}"


def escape(text: str) -> str:
    """Printable ASCII for any text, so that no character set, NUL or tab can alter it."""
    return text.encode("unicode_escape").decode("ascii")


def unescape(text: str) -> str:
    return text.encode("ascii").decode("unicode_escape") if "\\" in text else text
