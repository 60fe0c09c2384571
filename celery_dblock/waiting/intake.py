"""Stores the messages that a worker's tasks could not run, or else gives them back to the broker.

A message is acknowledged only once it is safe in one of the two.
"""

import logging
import random
import threading
from collections import deque
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from kombu.utils.uuid import uuid

from ..background import Background
from ..db import keys, waiters
from ..db.lanes import NewWaiter
from ..errors import ConfigurationError, DBLockError, StoreUnavailable
from ..locks.acquirer import Acquirer
from .broker import Broker
from .headers import Header
from .messages import Envelope
from .storing import Terms, new_waiter, store_all

logger = logging.getLogger("celery_dblock")

_MOST_ROWS, _MOST_BYTES = 200, 2**20  # in one statement, unless one waiter has more
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 15.0


class Parcel(NamedTuple):
    """A message that is to wait, or with no ``terms``, one to requeue."""

    envelope: Envelope
    header: Header
    queue: str
    about: dict[str, Any]
    terms: Terms | None
    is_new_send: bool  # for sure, though nothing tells it from an earlier send with its id
    on_safe: Callable[[], None]


class Intake:
    def __init__(
        self, app: Any, acquirer: Acquirer, broker: Broker, on_stored: Callable[[Any, Terms], None]
    ) -> None:
        self._app = app
        self._acquirer = acquirer
        self._broker = broker
        self._on_stored = on_stored
        self._to_store: deque[Parcel] = deque()
        self._to_requeue: deque[Parcel] = deque()
        self._unsafe = 0
        self._settled = threading.Condition()
        self._storer = Background("store", self._store, may_spawn=True)
        self._requeuer = Background("requeue", self._requeue, may_spawn=True)

    def add(self, parcel: Parcel) -> None:
        with self._settled:
            self._unsafe += 1
        self._pass_on(parcel)

    def drain(self, timeout: float) -> None:
        with self._settled:
            self._settled.wait_for(lambda: not self._unsafe, timeout)

    def _pass_on(self, parcel: Parcel) -> None:
        (self._to_store if parcel.terms else self._to_requeue).append(parcel)
        (self._storer if parcel.terms else self._requeuer).run_by(0)

    def _store(self) -> float:
        batch: list[tuple[Parcel, NewWaiter, Terms]] = []
        rows = size = 0
        while self._to_store and rows < _MOST_ROWS and size < _MOST_BYTES:
            parcel = self._to_store.popleft()
            assert parcel.terms
            try:
                new = self._new_waiter(parcel, parcel.terms, {new.attempt for _, new, _ in batch})
            except Exception as error:  # a header of any type may resist encoding
                self._give_up(parcel, error)
                continue
            batch.append((parcel, new, parcel.terms))
            rows, size = rows + len(new.locks), size + len(new.message)
        try:
            if batch:
                self._acquirer.manager.call(store_all, [(new, terms) for _, new, terms in batch])
        except DBLockError as error:
            for parcel, _, _ in batch:
                parcel.header.redelivered = True  # its row may have been stored after all
                self._give_up(parcel, error)
        else:
            for parcel, _, terms in batch:
                self._on_stored(parcel.about, terms)
                self._settle(parcel)
        return 0 if self._to_store else inf

    def _new_waiter(self, parcel: Parcel, terms: Terms, in_batch: set[str]) -> NewWaiter:
        header, call = parcel.header, self._acquirer.manager.call
        if parcel.is_new_send and (
            header.attempt in in_batch or call(waiters.known, [header.attempt])
        ):
            header.attempt = keys.digest(uuid())
        envelope = parcel.envelope.with_header(header)
        return new_waiter(self._app, self._broker, envelope, parcel.queue, parcel.about, terms)

    def _give_up(self, parcel: Parcel, error: Exception) -> None:
        parcel.header.is_unstorable = not isinstance(error, StoreUnavailable)
        name = f"{parcel.about['task']}[{parcel.about['id']}]"
        logger.error("Task %s is requeued, since it cannot be stored: %s", name, explain(error))
        self._pass_on(parcel._replace(terms=None))

    def _requeue(self) -> float:
        while self._to_requeue:
            parcel = self._to_requeue[0]
            backoff = min(_FIRST_BACKOFF * 2 ** min(parcel.header.requeues, 8), _LONGEST_BACKOFF)
            delay = backoff * random.uniform(0.7, 1)
            header = Header(**vars(parcel.header))
            header.requeues, header.waited = header.requeues + 1, header.waited + delay
            try:
                envelope = parcel.envelope.with_header(header)
                if not self._broker.publish_later(envelope, parcel.queue, delay):
                    header.delay = delay
                    self._broker.publish(parcel.envelope.with_header(header), parcel.queue)
            except Exception as error:  # each transport has errors of its own
                logger.warning("Cannot requeue a task, still trying: %s", error)
                parcel.header.redelivered = True
                self._to_requeue.rotate(-1)
                return monotonic() + 1
            self._settle(self._to_requeue.popleft())
        return inf

    def _settle(self, parcel: Parcel) -> None:
        try:
            parcel.on_safe()
        finally:
            with self._settled:
                self._unsafe -= 1
                self._settled.notify_all()


def explain(error: Exception) -> str:
    """A user without DDL rights is refused the missing table, in words that name no cure."""
    is_about_the_table = "_waiters" in str(error) and "migrate" not in str(error)
    cure = "; run 'celery-dblock migrate', and grant this user the rights to that table"
    return f"{error}{cure if is_about_the_table and isinstance(error, ConfigurationError) else ''}"
