"""A waiter on its way from the table into a worker's pool, and back if it does not get there."""

from collections.abc import Callable
from typing import Any

from ..db.records import Lock
from ..db.waiters import Waiter
from ..locks.lease import Hold
from .messages import Envelope, LocalMessage


class Handover(LocalMessage):
    """The table stands in for the broker: an ack deletes the row, and a requeue frees it.

    The claim keeps other workers from the row. The reservation keeps the waiter's tags for it,
    until its task takes them over.
    """

    def __init__(
        self,
        app: Any,
        envelope: Envelope,
        waiter: Waiter,
        claim: Hold,
        reservation: Hold,
        on_settled: Callable[["Handover", bool], None],
    ) -> None:
        super().__init__(app, envelope)
        self.waiter = waiter
        self.claim = claim
        self.reservation = reservation
        self.has_arrived = False  # at the consumer
        self.has_started = False
        self.has_killed_a_child = False
        self._on_settled: Callable[[Handover, bool], None] | None = on_settled

    @property
    def locks(self) -> tuple[Lock, ...]:
        return tuple(self.reservation.locks)

    def on_started(self) -> None:
        self.has_started = True
        self.reservation.forget()

    def ack(self, multiple: bool = False) -> None:
        self._settle(True)

    def reject(self, requeue: bool = False) -> None:
        self._settle(not requeue)

    def _settle(self, is_over: bool) -> None:
        on_settled, self._on_settled = self._on_settled, None
        if on_settled:
            on_settled(self, is_over)
