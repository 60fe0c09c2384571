"""A locked task's message as the worker's main process sees it.

Celery acknowledges a message, and announces its start, as it enters the pool. For a task that may
have to wait, both are deferred until its body starts. If it does wait, the message is
acknowledged once it is stored. So a kill cannot lose a waiter, and none shows as running.
"""

import itertools
import os
import threading
import zlib
from datetime import datetime, timedelta, timezone
from functools import cache, partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from celery.exceptions import TaskRevokedError, WorkerLostError
from kombu.utils.imports import symbol_by_name

from ..compat import context_of
from ..db import keys
from ..db.records import MICROSECONDS
from ..waiting.handover import Handover
from ..waiting.headers import Header
from ..waiting.intake import Parcel
from ..waiting.messages import Envelope
from ..waiting.results import mark_unrun
from .delivery import PROPERTY, UNCHECKED_FOR, Delivery
from .events import is_terminating, worker_state
from .outcomes import Deferred, Skipped
from .spec import spec_of

if TYPE_CHECKING:
    from .consumer import WaitingStep

_numbers = itertools.count(1)


@cache
def request_class(base: Any) -> type:
    """On top of the task's own Request class."""
    base = symbol_by_name(base)
    if getattr(base, "knows_locks", False):
        return base  # type: ignore[no-any-return]

    class LockedRequest(base):  # type: ignore[misc]
        knows_locks = True
        is_stopped = False
        _is_accepting = _is_cancelled = _is_deferred = False

        def __init__(self, message: Any, *args: Any, **options: Any) -> None:
            self._handover = message if isinstance(message, Handover) else None
            header = Header.read(message.headers)
            if self._handover:  # its channel needs no turn in the event loop
                options.update(on_ack=message.ack_log_error, on_reject=message.reject_log_error)
            elif header.delay:  # by this worker's clock, which may differ from the last one's
                eta = datetime.now(timezone.utc) + timedelta(seconds=header.delay)
                options["headers"] = {
                    **(options.get("headers") or message.headers),
                    "eta": eta.isoformat(),
                }
            header.delay = 0.0
            super().__init__(message, *args, **options)
            self._step: WaitingStep = self.app.dblock_step
            self._turn = threading.RLock()
            self._delivery = delivery = self._describe(header)
            self.request_dict["properties"] = {
                **self.request_dict["properties"],
                PROPERTY: delivery,
            }
            if self._may_wait():
                delivery.start_number = next(_numbers)
                self._step.unstarted[delivery.start_number] = self
                # On the instance, since Celery's subclass has this method and skips super().
                self.on_success = partial(self._on_return, self.on_success)  # type: ignore[has-type]

        def _describe(self, header: Header) -> Delivery:
            step, about = self._step, self.request_dict
            delivery = Delivery(header, monotonic(), step.broker.visibility_timeout, False)
            delivery.main_pid = os.getpid()
            if handover := self._handover:
                waiter, grant = handover.waiter, handover.reservation.grant
                header.sent_at = waiter.sent_at
                header.redelivered |= bool(waiter.abandoned)
                header.waited += (waiter.now - waiter.since) / MICROSECONDS
                delivery.locks, delivery.reservation = handover.locks, (grant.tokens, grant.owner)
                return delivery
            self._arrival = arrival = step.broker.arrival(self.message, step.consumer.task_consumer)
            delivery.is_broadcast = arrival.is_broadcast
            delivery.sent_after = step.note_arrival()
            header.redelivered |= arrival.is_redelivered is not False
            if arrival.is_redelivered:
                delivery.not_before = delivery.received_at + UNCHECKED_FOR
            send = header.send_id or arrival.message_id
            self._is_new_send = not (send or header.attempt or header.redelivered)
            # A retry that an older worker sent has its predecessor's header.
            generation = about.get("retries"), about.get("replaced_task_nesting")
            if not header.attempt or header.generation != str(generation):
                body = send or zlib.crc32(Envelope.of(self.message).body)
                header.attempt = keys.digest(self.id, self.type, arrival.queue, body, *generation)
                header.generation = str(generation)
            return delivery

        def _may_wait(self) -> bool:
            """A task that skips waits only as a successor, or in an outage."""
            options, about, header = (
                spec_of(self.task).options,
                self.request_dict,
                self._delivery.header,
            )
            is_successor = about.get("retries") or self.parent_id or header.redelivered
            is_watched = self.eventer and self.eventer.enabled
            return bool(
                options.runs_later or options.wait or is_successor or is_watched
                or self._handover or header.requeues
            )  # fmt: skip

        @property
        def _is_unstarted(self) -> bool:
            return self._delivery.start_number in self._step.unstarted

        def on_started(self) -> None:
            """From any thread."""
            with self._turn:
                if self._step.unstarted.pop(self._delivery.start_number, None):
                    if self._handover:
                        self._handover.on_started()
                    super().send_event("task-started")
                    if not self.task.acks_late:
                        self._acknowledge()
            self._step.wake_loop()

        def revoked(self) -> Any:
            header = self._delivery.header
            if header.is_rejected and not self._handover and not self._arrival.is_redelivered:
                worker_state().task_ready(self)
                self.reject(requeue=False)  # as it was while it had no broker
                return True
            return super().revoked()

        def send_event(self, type: str, **fields: Any) -> None:
            if type != "task-started" or not self._delivery.start_number:
                super().send_event(type, **fields)

        def on_accepted(self, *args: Any, **kwargs: Any) -> Any:
            self._is_accepting = bool(self._delivery.start_number) and not self.task.acks_late
            try:
                return super().on_accepted(*args, **kwargs)
            finally:
                self._is_accepting = False

        def acknowledge(self) -> None:
            if not self._is_accepting:
                self._acknowledge()

        def _acknowledge(self) -> None:
            with self._turn:
                self._step.unstarted.pop(self._delivery.start_number, None)
                if (
                    not self.acknowledged
                    and self._delivery.header.predecessor
                    and not self._is_deferred
                ):
                    self._step.end_inheritance(self._delivery.header)
                super().acknowledge()

        def reject(self, requeue: bool = False) -> None:
            with self._turn:
                self._step.unstarted.pop(self._delivery.start_number, None)
                super().reject(requeue=requeue)

        def cancel(self, *args: Any, **kwargs: Any) -> None:
            self._is_cancelled = True
            if self._handover:  # a broker would take it back along with the connection
                self._handover.reject(requeue=True)
            try:
                super().cancel(*args, **kwargs)
            except NotImplementedError:  # the solo pool's, which would fail the waiter
                if not self._is_unstarted:
                    raise

        def on_timeout(self, soft: bool, timeout: float) -> Any:
            if not soft and not self.task.acks_late:
                self._acknowledge()
            return super().on_timeout(soft, timeout)

        def _on_return(self, on_success: Any, outcome: Any, **kwargs: Any) -> Any:
            has_failed = not isinstance(outcome, tuple) or outcome[0]
            if not has_failed and not self._is_cancelled:
                self.on_started()  # the result may overtake the keeper's word
            return on_success(outcome, **kwargs)

        def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
            error = getattr(exc_info.exception, "exc", exc_info.exception)
            is_lost = issubclass(exc_info.type, WorkerLostError | SystemExit)
            if self._is_unstarted and (self._is_cancelled or is_terminating()):
                return worker_state().task_ready(self)  # it goes back with the connection
            if issubclass(exc_info.type, Deferred):
                worker_state().task_ready(self)
                return self._defer(*error.args)
            if is_lost and self._is_unstarted and self._may_survive_again():
                worker_state().task_ready(self)
                return self.reject(requeue=True)
            if is_lost and self.is_stopped:
                return self._end_as_stopped()
            if issubclass(exc_info.type, Skipped):
                self.send_event("task-revoked", terminated=False, signum=None, expired=False)
            if not self.task.acks_late:
                self._acknowledge()
            return super().on_failure(exc_info, *args, **kwargs)

        def _may_survive_again(self) -> bool:
            """Only once, in case it is this message that kills its process."""
            if not self._handover:
                return not self._delivery.header.redelivered
            is_first, self._handover.has_killed_a_child = (
                not self._handover.has_killed_a_child,
                True,
            )
            return is_first

        def _defer(self, terms: Any) -> None:
            if self._handover:
                return self.reject(requeue=True)
            self._is_deferred = True
            self._step.unstarted.pop(self._delivery.start_number, None)
            if not self._delivery.start_number:
                self.send_event("task-retried", exception="waits for its lock", traceback="")
            header, queue = self._delivery.header, self._arrival.queue
            envelope, about = Envelope.of(self.message), self.request_dict
            on_safe = partial(self._step.acknowledge, self)
            self._step.intake.add(
                Parcel(envelope, header, queue, about, terms, self._is_new_send, on_safe)
            )

        def _end_as_stopped(self) -> None:
            """It ignored the request to stop, and was killed."""
            worker_state().task_ready(self)
            self._acknowledge()
            self.send_event("task-revoked", terminated=True, signum=None, expired=False)
            error = TaskRevokedError("it was killed to free its lock")
            mark_unrun(self.app, self.task, context_of(self), error)

    return LockedRequest
