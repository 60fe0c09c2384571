"""Gets a run its lock, or decides what becomes of it instead."""

import logging
import os
import random
from collections.abc import Callable
from math import inf
from time import monotonic, sleep
from typing import Any, NoReturn

from .. import signals
from ..db import keys
from ..db.records import Holders, LockRequest, Row, describe_refusal
from ..errors import LockHeld, StoreUnavailable
from ..locks.lease import Lease
from . import delivery, unique
from .apps import acquirer_of
from .duplicates import Twins
from .endings import TurnedAway
from .line import LONGEST_STAY, Place
from .postponing import is_broadcast
from .request import is_terminating
from .spec import Spec
from .succession import is_predecessor

logger = logging.getLogger("celery_dblock")

_HANDOVER = 0.1  # how long a worker slot is spent on a lock that is about to come free
_LOOK_AWAY = 1.0
_LONGEST_BACKOFF = 15.0
_NEWEST_TTL = 300.0


class Admission:
    def __init__(self, task: Any, request: Any, spec: Spec, taken: list[Lease]) -> None:
        """Leases go into ``taken`` at once, so that any ending can release them."""
        self._task = task
        self._request = request
        self._spec = spec
        self._options = spec.options
        self._taken = taken
        self._in_worker = request is not None and not request.is_eager
        self._notes = delivery.Notes.take_from(request) if request else delivery.Notes()
        self._twins = Twins(task, request, self._notes)
        self._acquirer = acquirer_of(task.app)
        self._arrived_at = monotonic()
        self._verdicts: dict[tuple[str, int], bool] = {}

    @property
    def waited(self) -> float:
        return self._notes.waited_ms / 1000 + monotonic() - self._arrived_at

    def admit(self, args: Any, kwargs: Any) -> Lease:
        self._tag = self._spec.tag(self._task, args, kwargs)
        if not self._in_worker and (held := self._acquirer.reentered(self._tag)):
            if self._options.on_lost == "stop":
                held.check()
            return held
        lease = self._contend_in_worker() if self._in_worker else self._contend_here()
        self._acquirer.enter(lease)
        return lease

    def _contend_in_worker(self) -> Lease:
        while True:
            try:
                outcome = self._contend()
            except StoreUnavailable as error:
                logger.warning("Task %s waits for the lock database: %s", self._name, error)
                while self._taken:
                    self._taken[-1]._end(wait=False)
                    self._taken.pop()
                self._notes.setbacks += 1
                backoff = min(2.0 ** min(self._notes.setbacks - 2, 8), _LONGEST_BACKOFF)
                outcome = backoff * random.uniform(0.7, 1)
            if self._request.get(delivery.RECEIPT_HEADER) and is_terminating():
                raise TurnedAway("the worker is giving its message back")
            if isinstance(outcome, Lease):
                self._send_receipt()
                return outcome
            if not is_broadcast(self._task.app, self._request.delivery_info or {}):
                self._twins.note_requeue()
                self._notes.waited_ms = round(self.waited * 1000)
                delivery.requeue(self._task, self._request, self._notes, outcome)
                self._send_receipt()
                raise TurnedAway("requeued to wait for its lock")
            sleep(outcome)

    def _send_receipt(self) -> None:
        if number := self._request.get(delivery.RECEIPT_HEADER):
            self._acquirer.send_receipt(number)

    def _contend(self) -> Lease | float:
        """The lease, or how long to stay away. Raises if this copy is not to run at all."""
        policy, notes = self._options.on_conflict, self._notes
        if notes.is_twin:
            self._twins.yield_if_done()
        if notes.is_waiter:
            self._stand_as_newest("own_task")
        claim, wait = self._claim(), self._options.wait
        place = Place(self._acquirer, claim, notes) if policy == "queue" else None
        if place and not place.is_next():
            outcome: Lease | Holders = place.holders
            self._twins.notice(place.holders)
        elif place and notes.ticket:  # if newcomers stayed too, a burst would fill every slot
            outcome = self._take(claim, wait, place.stays_for, LONGEST_STAY)
        else:
            outcome = self._take(claim, wait, self._is_about_to_end)
        if isinstance(outcome, Lease):
            if place:
                place.leave()
            self._twins.yield_if_done()
            if policy == "coalesce" and not notes.is_waiter:
                self._stand_as_newest("anybody")
            if self._options.unique:
                self._taken += unique.hold_while_running(self._acquirer, claim, self._request)
            return outcome

        if place:
            self._report(outcome, "queued", logging.DEBUG)
            return place.wait(outcome)
        self._twins.yield_if_done(or_redelivered=True)  # before a refusal overwrites its result
        if policy == "coalesce":
            if not notes.is_waiter and not notes.is_twin:
                self._stand_as_newest("anybody")
                notes.is_waiter = True
            longest = _LOOK_AWAY
        elif self._includes_predecessor(outcome):
            longest = min(max(self.waited / 10, _LOOK_AWAY), _LONGEST_BACKOFF)
        else:
            self._refuse(outcome)
        self._report(outcome, "queued", logging.DEBUG)
        return min(max(min(row.age for row in outcome) / 4, 0.05), longest)

    def _contend_here(self) -> Lease:
        """A direct or eager call has no broker to wait in, so it waits where it is."""
        claim = self._claim()
        outcome = self._take(claim, self._options.wait, self._includes_predecessor)
        waits_its_turn = self._request and self._options.runs_later
        while not isinstance(outcome, Lease):
            if not waits_its_turn and not self._includes_predecessor(outcome):
                self._refuse(outcome)
            # A lease that this very process keeps would never end; the ttl bounds that wait.
            endless = not waits_its_turn or any(row.pid == os.getpid() for row in outcome)
            if self.waited > (claim.ttl if endless else inf):
                self._refuse(outcome)
            outcome = self._take(self._claim(), _LOOK_AWAY, self._includes_predecessor)
        return outcome

    def _take(
        self,
        claim: LockRequest,
        wait: float,
        is_brief: Callable[[Holders], bool],
        stay: float = _HANDOVER,
    ) -> Lease | Holders:
        def worth_waiting(holders: Holders) -> bool:
            self._twins.notice(holders)
            return bool(wait) or is_brief(holders)

        outcome = self._acquirer.acquire(claim, max(wait, stay), worth_waiting)
        if isinstance(outcome, Lease):
            self._taken.append(outcome)
        return outcome

    def _claim(self) -> LockRequest:
        request, options, notes = self._request, self._options, self._notes
        resumes = request and (request.retries or notes.redelivered or notes.setbacks)
        return self._acquirer.claim(
            keys.make(self._tag, keys.LOCK, 0),
            self._tag,
            options.ttl or self._acquirer.settings.ttl,
            task_id=str(request.id) if request else self._acquirer.current_task()[0],
            task_name=self._task.name,
            limit=options.limit,
            min_hold=options.min_hold,
            displaces="own_cooldown" if resumes and options.min_hold else "nobody",
            stops_holder=options.on_lost == "stop",
        )

    def _is_about_to_end(self, holders: Holders) -> bool:
        # A copy that has been requeued already knows that its predecessor takes its time.
        return not self._notes.waited_ms and self._includes_predecessor(holders)

    def _includes_predecessor(self, holders: Holders) -> bool:
        return any(self._is_predecessor(row, ask=len(holders) == 1) for row in holders)

    def _is_predecessor(self, row: Row, ask: bool) -> bool:
        # Remembered for the take, so that a successor that has begun to wait asks only once.
        known = (row.owner, row.finishing)
        if known not in self._verdicts:
            self._verdicts[known] = is_predecessor(row, self._task, self._request, ask)
        return row.running and self._verdicts[known]

    def _stand_as_newest(self, displaces: str) -> None:
        """The newest trigger answers for all before it, so no later one relies on a lost copy."""
        claim = self._acquirer.claim(
            keys.make(self._tag, keys.NEWEST, keys.digest(self._task.name)),
            self._tag,
            _NEWEST_TTL,
            renew=False,
            task_id=str(self._request.id),
            task_name=self._task.name,
            displaces=displaces,
        )
        newer = self._acquirer.acquire(claim)
        if not isinstance(newer, Lease):
            reason = f"{self._tag!r} will be run by the newer copy {newer[0].task_id!r}"
            self._report(newer, "skipped", logging.INFO, reason)
            delivery.skip(self._task, self._request, reason)

    def _refuse(self, holders: Holders) -> NoReturn:
        reason = describe_refusal(self._tag, holders)
        if self._in_worker:
            unique.end(self._task, self._request, wait=True)
        if not self._request or self._options.on_conflict != "skip":
            self._report(holders, "raised", logging.DEBUG)
            raise LockHeld(reason)
        self._report(holders, "skipped", logging.INFO, reason)
        delivery.skip(self._task, self._request, reason)

    def _report(self, holders: Holders, outcome: str, level: int, reason: str = "") -> None:
        if logger.isEnabledFor(level):
            reason = reason or (describe_refusal(self._tag, holders) if holders else "not its turn")
            logger.log(level, "Task %s %s: %s", self._name, outcome, reason)
        if signals.lock_refused.receivers:
            signals.lock_refused.send(
                self._task,
                task_id=self._request and self._request.id,
                tag=self._tag,
                holders=[row.info() for row in holders],
                outcome=outcome,
            )

    @property
    def _name(self) -> str:
        return f"{self._task.name}[{self._request.id if self._request else ''}]"
