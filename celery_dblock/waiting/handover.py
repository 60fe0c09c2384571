"""Takes a waiter from the table into a worker's pool, and back if it does not get there.

1. Claim the waiter and reserve its tags, in one commit. Of two workers, one wins.
2. Give its message to Celery's own handler. The task takes the reservation over as it starts.
3. The table stands in for the broker: an ack deletes the row, and a requeue frees the claim.
"""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

from kombu.exceptions import ContentDisallowed, DecodeError

from ..background import Jobs
from ..db import keys, polling, waiters
from ..db.lanes import UNDECODABLE, Waiter
from ..db.records import FOR_WAITER, Lock, LockRequest
from ..db.store import Store
from ..errors import DBLockError
from ..locks.acquirer import Acquirer
from ..locks.lease import Hold
from .broker import Broker
from .endings import claim_request, done_life
from .headers import Header
from .messages import Envelope, LocalMessage
from .schedule import inherited
from .survey import Survey

logger = logging.getLogger("celery_dblock")

Verdict = Literal["ack", "reject", "requeue"]


def log_duplicate(task_name: str, task_id: str) -> None:
    logger.info("Task %s[%s] was delivered twice; its first copy has finished", task_name, task_id)


class Handover(LocalMessage):
    def __init__(
        self,
        app: Any,
        envelope: Envelope,
        waiter: Waiter,
        holds: list[Hold],
        on_settled: Callable[["Handover", Verdict], None],
    ) -> None:
        super().__init__(app, envelope)
        self.envelope = envelope
        self.waiter = waiter
        self.claim, self.reservation = holds
        self.has_arrived = False  # at the consumer
        self.has_started = False
        self.has_killed_a_child = False
        self._on_settled: Callable[[Handover, Verdict], None] | None = on_settled

    @property
    def locks(self) -> tuple[Lock, ...]:
        return tuple(self.reservation.locks)

    def on_started(self) -> None:
        self.has_started = True
        self.reservation.forget()

    def ack(self, multiple: bool = False) -> None:
        self._settle("ack")

    def reject(self, requeue: bool = False) -> None:
        self._settle("requeue" if requeue else "reject")

    def _settle(self, verdict: Verdict) -> None:
        on_settled, self._on_settled = self._on_settled, None
        if on_settled:
            on_settled(self, verdict)


class Handovers:
    def __init__(
        self,
        app: Any,
        acquirer: Acquirer,
        broker: Broker,
        jobs: Jobs,
        ttl_of: Callable[[Any], float],
        wake: Callable[[Iterable[str]], None],
    ) -> None:
        self.deliver: Callable[[Handover], None] | None = None  # while the consumer runs
        self._app = app
        self._acquirer = acquirer
        self._call = acquirer.manager.call
        self._broker = broker
        self._jobs = jobs
        self._ttl_of = ttl_of
        self._wake = wake
        self._under_way: dict[int, Handover] = {}
        self._killers: set[str] = set()

    def unstarted(self) -> list[Handover]:
        return [each for each in list(self._under_way.values()) if not each.has_started]

    def fetch(self, waiter: Waiter, found: Survey) -> bool:
        acquirer = self._acquirer
        reserve = self._reservation_request(waiter, found)
        claim = claim_request(acquirer, waiter.attempt, reserve.ttl, waiter.task_id)
        rows = inherited(waiter, found.holders)
        holds: list[Any] = acquirer.acquire_each([claim] if rows else [claim, reserve])
        is_handed_over = False
        try:
            if rows and isinstance(holds[0], Hold):
                tokens = {row.key: row.token for row in rows}
                holds.append(acquirer.transfer((tokens, rows[0].owner), reserve))
            if all(isinstance(hold, Hold) for hold in holds) and self._is_still_next(waiter):
                is_handed_over = self._hand_over(waiter, holds)
        finally:
            for hold in holds:
                if isinstance(hold, Hold) and not is_handed_over:
                    hold.grant.awaited = True
                    hold.release(wait=False)
        for error in holds:
            if isinstance(error, DBLockError):
                raise error
        if is_handed_over:
            self._wake(lock.digest for lock in reserve.locks if not lock.is_plain)
        return is_handed_over

    def stop(self) -> None:
        """Celery drops the messages that it has not started, without a word to their channel."""
        self.deliver = None
        for handover in self.unstarted():
            self._jobs.add(partial(self._withdraw, handover))

    def _reservation_request(self, waiter: Waiter, found: Survey) -> LockRequest:
        is_cooling = any(not r.running and r.task_id == waiter.task_id for r in found.holders)
        return self._acquirer.request(
            tuple(lock._replace(tag=found.tags[lock.digest]) for lock in waiter.wanted),
            self._ttl_of(self._app.tasks[waiter.task_name]),
            FOR_WAITER,
            task_id=waiter.task_id,
            task_name=waiter.task_name,
            displaces="own_cooldown" if is_cooling else "nobody",
            wakes=True,
        )

    def _is_still_next(self, waiter: Waiter) -> bool:
        """The last holder may have stored its retry between the survey's two reads."""
        if waiter.policy != "ordered":
            return True
        digests = [lock.digest for lock in waiter.wanted if lock.is_plain]
        ahead = self._call(polling.first, digests, 1)
        return not any(w.policy == "ordered" and w.rank < waiter.rank for w in ahead)

    def _hand_over(self, waiter: Waiter, holds: list[Hold]) -> bool:
        stored = self._call(waiters.fetch, waiter.attempt)
        if not stored:
            if self._call(waiters.remove, [waiter.attempt]):
                log_duplicate(waiter.task_name, waiter.task_id)
            return False
        waiter, data = stored[0]._replace(abandoned=waiter.abandoned), stored[1]
        if waiter.ends_at <= waiter.now:
            return False
        handover = Handover(self._app, Envelope.unpack(data), waiter, holds, self._settle)
        handover.has_killed_a_child = waiter.attempt in self._killers
        try:
            handover.decode()
        except (ContentDisallowed, DecodeError) as error:  # Celery would log its arguments
            name = f"{waiter.task_name}[{waiter.task_id}]"
            logger.error("Task %s is dropped: decoding it gave %s", name, type(error).__name__)
            self._call(waiters.end, [waiter.attempt], UNDECODABLE)
            return False
        self._under_way[id(handover)] = handover
        if deliver := self.deliver:
            deliver(handover)
        else:
            handover.reject(requeue=True)
        return True

    def _settle(self, handover: Handover, verdict: Verdict) -> None:
        attempt, is_over = handover.waiter.attempt, verdict != "requeue"
        self._under_way.pop(id(handover), None)
        is_suspect = handover.has_killed_a_child and not is_over
        (self._killers.add if is_suspect else self._killers.discard)(attempt)
        if verdict == "reject" and self._broker.keeps_dead_letters:
            self._jobs.add(partial(self._dead_letter, handover))

        def write() -> None:
            if is_over and not handover.has_started:
                life = done_life(self._broker.visibility_timeout)
                self._call(Store.mark, {keys.DONE + attempt: life})
            if is_over:
                self._call(waiters.remove, [attempt])
            handover.claim.release(wait=not is_over)
            handover.reservation.release(wait=False)
            if not is_over or handover.waiter.policy == "ordered":
                self._wake(lock.digest for lock in handover.locks)

        self._jobs.add(write)

    def _dead_letter(self, handover: Handover) -> None:
        """Only a message that a consumer rejects reaches the broker's dead-letter queue."""
        header = Header.read(handover.headers)
        header.is_rejected, header.attempt = True, ""
        self._broker.publish(handover.envelope.with_header(header), handover.waiter.queue)

    def _withdraw(self, handover: Handover) -> None:
        """Without its reservation the task cannot start. If it has just started, it says so."""
        handover.reservation.release(wait=True)

        def give_back() -> None:
            if not handover.has_started:
                handover.reject(requeue=True)

        self._jobs.add(give_back, delay=1 if handover.reservation.lost else 0)
