"""What a stored waiter is.

A waiter has one row for each of its tags. Waiters that want the same locks and need the same kind
of worker form a lane, and only a lane's first can be next.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from . import keys
from .records import (
    MICROSECONDS,
    Lock,
    as_datetime,
)

FIRST = -1  # a priority ahead of any broker's
# A worker renews its routes' markers after a third of this. A waiter whose route has had none
# for this long is stranded.
ROUTE_LIFE = 30

# Endings. A standby is a send that `unique` absorbed, kept in case the other copy never runs.
EXPIRED, REVOKED, CANCELLED, SUPERSEDED = "expired", "revoked", "cancelled", "superseded"
UNDECODABLE = "refused as undecodable"
RESEND, RESEND_AS_NEW = "resend", "resend as new"

# A lane's key: the tag's digest, one of these letters, then digests of its kind and its route.
ALONE, _OTHER = "a", "o"  # whether a holder of slot 0 is sure to keep it waiting
KIND_ENDS = keys.DIGEST_LENGTH + 17


@dataclass(frozen=True, slots=True)
class WaiterInfo:
    """A task that is to run once its tag is free. Times are the database's, in UTC."""

    tag: str
    task_id: str
    task_name: str
    since: datetime
    due_at: datetime
    stranded: bool = False  # no live worker can run it


class Waiter(NamedTuple):
    """One of a waiter's rows as it was at ``now``. Times are microseconds."""

    attempt: str
    lane: str
    route: str
    broker: str
    tag: str
    task_id: str
    task_name: str
    queue: str
    policy: str
    locks: str
    ending: str
    priority: int  # the lowest goes first
    resumes: int  # it is a retry or a redelivery, so its own cooldown does not stop it
    since: int
    sent_at: int  # on the sender's clock
    due_at: int
    ends_at: int
    now: int = 0
    claimed: int = 0
    served: int = 1  # whether a live worker has said that it can run this route
    stale: int = 0  # a later trigger from its sender has started
    abandoned: int = 0  # its last worker was cut off, perhaps after it had run the task

    @property
    def digest(self) -> str:
        return self.lane[: keys.DIGEST_LENGTH]

    @property
    def rank(self) -> tuple[int, int, int, str]:
        return self.priority, self.since, self.sent_at, self.attempt

    @property
    def wanted(self) -> list[Lock]:
        """Its locks, without their tags' texts, which are each in that tag's row."""
        entries = (entry.split() for entry in self.locks.split(","))
        return [Lock(key, "", int(limit) or 1, limit == "0") for key, limit in entries]

    @property
    def stranded(self) -> bool:
        return not self.served and self.now - self.since > ROUTE_LIFE * MICROSECONDS

    def info(self) -> WaiterInfo:
        times = as_datetime(self.since), as_datetime(self.due_at)
        return WaiterInfo(self.tag, self.task_id, self.task_name, *times, self.stranded)


class NewWaiter(NamedTuple):
    attempt: str
    locks: tuple[Lock, ...]
    policy: str
    kind: str  # waiters of different kinds never share a lane
    broker: str
    queue: str
    task_id: str
    task_name: str
    stamps: Collection[str]
    priority: int
    sent_at: int | None  # None: the database's clock
    due_in: int
    ends_in: int | None
    message: bytes
    resumes: bool = False
    series: str = ""  # names its sender's newest marker
    ending: str = EXPIRED

    def lane(self, lock: Lock) -> str:
        if self.ending == RESEND:
            return "x"  # which is no tag's
        is_alone = lock.is_plain and self.policy != "replace"
        kind = keys.digest(self.kind, self.task_name, spell(self.locks))[:16]
        return f"{lock.digest}{ALONE if is_alone else _OTHER}{kind}{self.route[:8]}"

    @property
    def route(self) -> str:
        return route_of(self.broker, self.queue, self.task_name)


def route_of(broker: str, queue: str, task_name: str) -> str:
    """What a worker needs in order to run a waiter."""
    return keys.digest(broker, queue, task_name)


def spell(locks: Sequence[Lock]) -> str:
    return ",".join(f"{lock.key} {0 if lock.shared else lock.limit}" for lock in locks)
