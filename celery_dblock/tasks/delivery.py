"""What a worker's main process knows of a message, and passes on to its run."""

from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..db.records import Lock
from ..locks.manager import Reservation
from ..waiting.headers import Header

PROPERTY = "dblock_delivery"  # among a request's properties, which no retry copies


@dataclass(slots=True)
class Delivery:
    header: Header
    received_at: float
    visibility_timeout: float
    is_broadcast: bool
    start_number: int = 0  # the main process acknowledges it once the run has sent this back
    main_pid: int = 0
    # For a waiter.
    locks: tuple[Lock, ...] = ()
    reservation: Reservation | None = None

    @property
    def may_have_a_copy(self) -> bool:
        """It came twice, or has been here long enough for the broker to send it out again."""
        is_overdue = 0 < self.visibility_timeout / 2 < monotonic() - self.received_at
        return self.header.redelivered or is_overdue


def delivery_of(request: Any) -> Delivery | None:
    found = request and request.properties and request.properties.get(PROPERTY)
    return found if isinstance(found, Delivery) else None
