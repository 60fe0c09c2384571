"""What a worker's main process knows of a message, and passes on to its run."""

from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..db.records import Lock
from ..locks.manager import Reservation
from ..waiting.headers import Header

PROPERTY = "dblock_delivery"  # among a request's properties, which no retry copies
_PROMPT = 0.25  # seconds: too few for a redelivery to have been noticed, sent and run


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
        """It came twice, was published again, or is here long enough to be sent out again."""
        is_overdue = 0 < self.visibility_timeout / 2 < monotonic() - self.received_at
        return self.header.redelivered or bool(self.header.requeues) or is_overdue

    @property
    def may_be_outdated(self) -> bool:
        """A message in the pool outlives its connection, whose loss has it delivered elsewhere."""
        return self.may_have_a_copy or monotonic() - self.received_at > _PROMPT


def delivery_of(request: Any) -> Delivery | None:
    found = request and request.properties and request.properties.get(PROPERTY)
    return found if isinstance(found, Delivery) else None
