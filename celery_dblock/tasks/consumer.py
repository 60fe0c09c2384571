"""The bootstep that gives a worker's consumer its waiters."""

import logging
import socket
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from celery import bootsteps

from ..db import keys, waiters
from ..db.records import TIMEOUT
from ..db.store import Store, batches
from ..errors import ConfigurationError
from ..keeper.client import KeeperClient
from ..waiting.broker import Broker
from ..waiting.dispatcher import Dispatcher
from ..waiting.handover import Handover
from ..waiting.headers import Header
from ..waiting.intake import Intake
from ..waiting.messages import stamp_keys
from ..waiting.storing import FOLDING, Terms
from . import events
from .apps import acquirer_of
from .delivery import Arrivals
from .spec import is_locked, spec_of

logger = logging.getLogger("celery_dblock")


class WaitingStep(bootsteps.StartStopStep):
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **_: Any) -> None:
        self.consumer = consumer
        self.broker = Broker(consumer.app)
        # By number. They outlive the pool's own records, which a shutdown drops before the jobs.
        self.unstarted: dict[int, Any] = {}
        self._acquirer = acquirer = acquirer_of(consumer.app)
        self._call = acquirer.manager.call
        self.intake = Intake(consumer.app, acquirer, self.broker, self._on_stored)
        self.dispatcher = Dispatcher(consumer, acquirer, self.broker, self._ttl_of)
        self._for_loop: deque[Callable[[], None]] = deque()
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._arrivals = Arrivals()
        self._is_consuming = False
        self._last_acks: list[Any] = []
        self._handlers = {
            "started": self._on_started,
            "released": self.dispatcher.wake,
            "stopped": self._on_stopped,
        }
        for name, handler in self._handlers.items():
            events.handlers[name].append(handler)  # type: ignore[arg-type]
        consumer.app.dblock_step = self

    def start(self, parent: Any) -> None:
        self._is_consuming = True
        self._last_acks.clear()
        for number, request in list(self.unstarted.items()):
            if not request.time_start:  # it went back with the last connection
                self.unstarted.pop(number, None)
        if parent.hub:
            parent.hub.add_reader(self._bell, self._on_bell)
        self.dispatcher.start(partial(self._deliver, parent.create_task_handler()))

    def stop(self, parent: Any) -> None:
        self._is_consuming = False
        self._for_loop.clear()
        self.dispatcher.stop()

    def shutdown(self, parent: Any) -> None:
        """The pool has stopped, and the channel is about to close."""
        self.stop(parent)
        self.intake.drain(4 * TIMEOUT)
        for request in self._last_acks:
            if not request.message.acknowledged:
                request.message.ack_log_error(logger, parent.connection_errors)
        parent.perform_pending_operations()  # Celery 5.3 would drop these acknowledgements
        self.dispatcher.jobs.drain(TIMEOUT)
        for name, handler in self._handlers.items():
            with suppress(ValueError):
                events.handlers[name].remove(handler)  # type: ignore[arg-type]

    def note_arrival(self) -> float:
        """Returns the earliest that the broker can have sent the message."""
        consumer = self.consumer  # whose prefetch count may be for each of its queues
        return self._arrivals.add(consumer.qos.value * len(consumer.task_consumer.queues))

    def acknowledge(self, request: Any) -> None:
        """From any thread, even once the event loop has ended."""
        if self._is_consuming:
            request.acknowledge()
            self.wake_loop()
        elif not request.acknowledged:
            self._last_acks.append(request)

    def wake_loop(self) -> None:
        """Before kombu 5.7, the event loop sleeps through what another thread asks of it."""
        if self.consumer.hub:
            with suppress(OSError):
                self._clapper.send(b".")

    def wake(self, broker_name: str, digest: str) -> None:
        """A sender's message came through this worker's broker, so its name for it is an alias."""
        dispatcher = self.dispatcher

        def learn_and_wake() -> None:
            dispatcher.routes.add_alias(broker_name)
            dispatcher.wake([digest])

        if broker_name in dispatcher.routes.broker_names:
            dispatcher.wake([digest])
        else:
            dispatcher.jobs.add(learn_and_wake)

    def revoke(self, task_ids: Iterable[str], stamps: Mapping[str, Any] | list[str]) -> None:
        """A worker forgets a revoke as it restarts, so the tables must hear of it."""
        if isinstance(stamps, list):  # as the command line gives them
            stamps = dict(stamp.split("=", 1) for stamp in stamps)
        ids, stamped = list(map(str, task_ids)), stamp_keys(stamps)

        def write() -> None:
            for batch in batches(ids, 500):
                freed = self._call(Store.end_reservations, batch)
                self.dispatcher.wake(keys.subject(row.key) for row in freed)
            with suppress(ConfigurationError):  # without the table, there are no waiters
                for batch in batches(ids, 500):
                    self._call(waiters.revoke, batch)
                if stamped:
                    self._call(waiters.revoke, (), stamped)
                self.dispatcher.look_for_ended()

        self.dispatcher.jobs.add(write)

    def end_inheritance(self, header: Header) -> None:
        """Free what was reserved for a successor, if that did not take it over."""

        def write() -> bool:
            holders = self._call(Store.holders, [lock.digest for lock in header.given_locks])
            if left := [row for row in holders if row.owner == header.reservation_owner]:
                self._call(Store.evict, left)
                self.dispatcher.wake(keys.subject(row.key) for row in left)
            return any(row.running and row.owner == header.predecessor for row in holders)

        self.dispatcher.jobs.add(write)

    def _deliver(self, handle: Callable[[Any], None], handover: Handover) -> None:
        def arrive() -> None:
            handover.has_arrived = True
            handle(handover)

        if self.consumer.hub:
            self._for_loop.append(arrive)
            self.wake_loop()
        else:
            self.consumer.timer.call_after(0, arrive)  # as Celery starts a task with an eta

    def _on_bell(self) -> None:
        self._bell.recv(4096)
        if len(self._for_loop) > 1:
            self.wake_loop()
        if self._for_loop:  # one at a time, since the solo pool runs it before it returns
            self._for_loop.popleft()()

    def _on_stored(self, about: Mapping[str, Any], terms: Terms) -> None:
        """A revoke that came while the message was on its way to the table found no row."""
        state = events.worker_state()
        stamps = set(stamp_keys(state.revoked_stamps.copy()))
        if about["id"] in state.revoked or stamps.intersection(stamp_keys(about.get("stamps"))):
            self.revoke([about["id"]], {})
        self.dispatcher.wake_soon(lock.digest for lock in terms.locks)
        if terms.policy in FOLDING:
            self.dispatcher.look_for_ended()

    def _on_started(self, number: int) -> None:
        if request := self.unstarted.get(number):
            request.on_started()

    def _on_stopped(self, task_id: str) -> None:
        for request in list(events.worker_state().active_requests):
            if request.id == task_id:
                request.is_stopped = True
        if isinstance(manager := self._acquirer.manager, KeeperClient):
            manager.reconcile_now()  # a signal does not reach the threads pool's tasks

    def _ttl_of(self, task: Any) -> float:
        return (is_locked(task) and spec_of(task).options.ttl) or self._acquirer.settings.ttl
