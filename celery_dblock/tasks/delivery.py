"""What a worker's main process knows of a message, and passes on to its run."""

from collections import deque
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any

from ..db.records import Lock
from ..locks.manager import Reservation
from ..waiting.headers import Header

PROPERTY = "dblock_delivery"  # among a request's properties, which no retry copies
# A first delivery that reaches its lock within so many seconds is spared the look for a finished
# copy. That is safe because a redelivery waits as long before it asks for the lock.
UNCHECKED_FOR = 0.5


@dataclass(slots=True)
class Delivery:
    header: Header
    received_at: float
    visibility_timeout: float
    is_broadcast: bool
    sent_after: float = inf  # the earliest that the broker can have sent it
    not_before: float = 0
    start_number: int = 0  # the main process acknowledges it once the run has sent this back
    main_pid: int = 0
    # For a waiter.
    locks: tuple[Lock, ...] = ()
    reservation: Reservation | None = None

    @property
    def may_have_a_copy(self) -> bool:
        """It came twice, was published again, or is here long enough to be sent out again."""
        is_overdue = 0 < self.visibility_timeout / 2 < monotonic() - self.received_at
        return self.header.redelivered or bool(self.header.requeues) or is_overdue

    @property
    def may_be_outdated(self) -> bool:
        """A message in the pool outlives its connection, whose loss has it delivered elsewhere."""
        age = monotonic() - min(self.sent_after, self.received_at)
        return self.may_have_a_copy or age > UNCHECKED_FOR


class Arrivals:
    """Bounds how long a message has lain in the socket of a worker that was busy or stalled.

    A broker sends no more than its prefetch count ahead of the acknowledgements. So it sent each
    message after the arrival of the one that came so many places earlier.
    """

    def __init__(self) -> None:
        self._times: deque[float] = deque()
        self._most_in_flight = 0

    def add(self, prefetch_count: int) -> float:
        """Returns the earliest that this message can have been sent. A count of 0 is no limit."""
        self._most_in_flight = max(self._most_in_flight, prefetch_count)
        self._times.append(monotonic())
        if len(self._times) <= self._most_in_flight:
            return -inf
        earlier = self._times.popleft()
        return earlier if prefetch_count else -inf


def delivery_of(request: Any) -> Delivery | None:
    found = request and request.properties and request.properties.get(PROPERTY)
    return found if isinstance(found, Delivery) else None
