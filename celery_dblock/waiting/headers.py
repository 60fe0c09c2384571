"""The header that this package adds to a locked task's message."""

import json
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import cache
from time import monotonic, time
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware

from ..db import keys
from ..db.records import FOR_MESSAGE, Lock, as_microseconds

NAME = "dblock"
UNIQUE = "dblock_reservation"  # the key of the row that `unique` reserved for this message


@dataclass
class Header:
    """It travels as JSON text, which every broker carries unchanged."""

    # From the sender.
    send_id: str = ""
    sender: str = ""
    sent_at: int = 0  # rises with each send of its sender
    wall_clock: float = 0.0
    has_new_id: bool = False  # no earlier send can have had its task id
    locks: list[Any] = field(default_factory=list)  # in place of those that its arguments give
    goes_first: bool = False
    predecessor: str = ""  # the owner that passes its lock on to this message
    forgotten: list[str] = field(default_factory=list)  # finished tasks whose results are gone
    # From a worker that has stored or requeued it.
    attempt: str = ""
    generation: str = ""  # the retry and replacement that ``attempt`` belongs to
    redelivered: bool = False
    is_unstorable: bool = False
    is_rejected: bool = False
    requeues: int = 0
    delay: float = 0.0
    waited: float = 0.0

    @classmethod
    def new(cls, delay: float = 0) -> "Header":
        clock = _clock(os.getpid())
        # A trigger that is meant for later is not outdated by one that is sent for now.
        return cls(os.urandom(14).hex(), f"{clock.name}+{round(delay)}", clock.read(), time())

    @classmethod
    def read(cls, headers: Any) -> "Header":
        header = cls()
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            for name, value in json.loads(headers[NAME]).items():
                if type(value) is type(getattr(header, name, None)):
                    setattr(header, name, value)
        return header

    def __str__(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if value})

    @property
    def given_locks(self) -> tuple[Lock, ...]:
        return tuple(Lock.on(*lock) for lock in self.locks)

    def give_locks(self, locks: tuple[Lock, ...]) -> None:
        self.locks = [lock[1:] for lock in locks]

    @property
    def reservation_owner(self) -> str:
        return (FOR_MESSAGE + self.send_id)[:32]

    def series(self, task_name: str, locks: tuple[Lock, ...]) -> str:
        """Names the triggers among which ``sent_at`` is sure to tell the newest."""
        return self.sender and keys.digest(task_name, self.sender, *(lock.key for lock in locks))


def seconds_until(app: Any, moment: Any) -> float:
    """For a countdown, an eta or an expiry, in any form that Celery takes."""
    if isinstance(moment, str):
        moment = maybe_iso8601(moment)
    if isinstance(moment, datetime):
        moment = maybe_make_aware(moment, app.timezone) - datetime.now(timezone.utc)
    return moment.total_seconds() if isinstance(moment, timedelta) else float(moment or 0)


class _Clock:
    """Starts at the time of day, and never goes back whatever becomes of that."""

    def __init__(self) -> None:
        self.name = os.urandom(8).hex()
        self._offset = time() - monotonic()
        self._last = 0
        self._turn = threading.Lock()

    def read(self) -> int:
        with self._turn:
            self._last = max(self._last + 1, as_microseconds(self._offset + monotonic()))
            return self._last


@cache
def _clock(_pid: int) -> _Clock:
    return _Clock()
