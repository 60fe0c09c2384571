"""What is asked of the store, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import datetime, timezone
from operator import attrgetter
from threading import Thread
from time import monotonic
from typing import Literal, NamedTuple

from . import keys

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

# A waiter that has not started this many seconds after its reservation may be passed or moved.
STUCK_AFTER = 1

Displaces = Literal["nobody", "own_cooldown", "own_task", "anybody"]

# An owner is 32 hex digits. These words in one tell what kind of holder it is.
GATE = "shared"  # keeps slot 0 from plain holders for as long as the tag has sharers
FOR_MESSAGE = "-sent"  # a reservation for a task that is in the broker
FOR_WAITER = "-next"  # a reservation for a waiter that is on its way into a pool


class Lock(NamedTuple):
    """One thing to hold. ``key`` is its row, or that of its first slot."""

    key: str
    tag: str
    limit: int = 1
    shared: bool = False

    @classmethod
    def on(cls, tag: str, limit: int = 1, shared: bool = False) -> "Lock":
        return cls(keys.make(tag, keys.LOCK, 0), tag, limit, shared)

    @property
    def is_plain(self) -> bool:
        return self.limit == 1 and not self.shared

    @property
    def digest(self) -> str:
        return self.key[: keys.DIGEST_LENGTH]


class LockRequest(NamedTuple):
    """One attempt to acquire all of these locks. Repeating it, with the same owner, is harmless."""

    locks: tuple[Lock, ...]
    owner: str
    ttl: float
    pid: int
    task_id: str = ""
    task_name: str = ""
    min_hold: float = 0
    displaces: Displaces = "nobody"
    renew: bool = True
    stops_holder: bool = False
    wakes: bool = False  # its release is reported, so that the next waiter starts at once

    def grant(self, tokens: dict[str, int], sent_at: float) -> "Grant":
        return Grant(
            *(tokens, self.owner, self.ttl, self.pid, sent_at, self.task_id, self.renew),
            *(self.stops_holder, self.wakes, self.min_hold > 0),
        )


@dataclass(slots=True, eq=False)
class Grant:
    """One owner's rows. Times are on the monotonic clock, which a host's processes share."""

    tokens: dict[str, int]  # by key, in the order of the request's locks
    owner: str
    ttl: float
    pid: int
    renewed_at: float
    task_id: str = ""
    renew: bool = True
    stops_holder: bool = False
    wakes: bool = False
    release_alone: bool = False  # it has a cooldown to keep, or a fence that may block
    awaited: bool = False  # others are likely to wait for it, so its release is not delayed
    unused: bool = False  # no body ran under it, so its release cancels its cooldown
    lost: bool = False
    stopped: bool = False  # somebody has asked for its task to be stopped
    # These mean something in one process only.
    known_since: float = field(default_factory=monotonic)
    on_lost: Callable[[], None] | None = None
    thread: Thread | None = None

    @property
    def deadline(self) -> float:
        return self.renewed_at + self.ttl * (GIVE_UP_AFTER if self.renew else 1)

    def __reduce__(self) -> tuple[object, ...]:
        return Grant, _portable(self)


_portable = attrgetter(*[field.name for field in fields(Grant)][:-3])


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
    def reserved(self) -> bool:
        """Held for a task that has not started."""
        return FOR_MESSAGE in self.owner or FOR_WAITER in self.owner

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
            as_datetime(self.acquired_at),
            as_datetime(self.free_at),
        )


Holders = list[Row]


def as_datetime(microseconds: int) -> datetime:
    return datetime.fromtimestamp(microseconds / MICROSECONDS, timezone.utc)


def as_microseconds(seconds: float) -> int:
    return round(seconds * MICROSECONDS)


def describe_refusal(holders: Holders) -> str:
    first = holders[0]
    tag = first.tag
    who = f"{escape(first.host)}:{first.pid}"
    if first.task_name:
        its_id = f"[{escape(first.task_id)}]" if first.task_id else ""
        who = f"{escape(first.task_name)}{its_id} on {who}"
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
