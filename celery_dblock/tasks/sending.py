"""``apply_async`` of a locked task: it may publish the message, store it, or have it absorbed."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from math import inf
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from kombu.exceptions import OperationalError
from kombu.utils.uuid import uuid

from .. import signals
from ..db import keys, waiters
from ..db.lanes import NewWaiter, Waiter
from ..db.records import Lock, Row
from ..errors import DBLockError, StoreUnavailable
from ..locks.lease import Hold
from ..waiting import headers
from ..waiting.headers import Header, seconds_until
from ..waiting.intake import explain
from ..waiting.messages import Envelope, Interceptor
from ..waiting.storing import Terms, new_waiter, store_all
from . import unique, wake
from .apps import AppAcquirer, acquirer_of
from .interrupt import Stopped
from .run import Successor, worker_run
from .settings import has_database
from .spec import spec_of
from .succession import forgotten

logger = logging.getLogger("celery_dblock")

_CANVAS = ("link", "link_error", "chain", "chord", "group_id", "parent_id")
# After a failure, sends go out unchecked for a while, and do not each wait for a timeout.
_RESPITE = 5.0
_down_until: WeakKeyDictionary[AppAcquirer, float] = WeakKeyDictionary()


class Send:
    def __init__(
        self,
        task: Any,
        publish: Callable[..., Any],
        args: Any,
        kwargs: Any,
        options: dict[str, Any],
    ) -> None:
        self._task = task
        self._spec = spec_of(task)
        self._publish = partial(publish, args, kwargs)
        self._args, self._kwargs, self._options = args or (), kwargs or {}, options
        self._due_in = max(
            0, seconds_until(task.app, options.get("countdown") or options.get("eta"))
        )
        self._header = Header.new(self._due_in)
        self._header.has_new_id = not options.get("task_id")
        self._header.forgotten = list(forgotten)
        # Somebody depends on this very message, as every part of a canvas does.
        self._is_awaited = any(options.get(name) for name in ("task_id", *_CANVAS))
        self._id = options.get("task_id") or uuid()
        self._extra_headers: dict[str, str] = {}

    def send(self) -> Any:
        run, lock_options = worker_run(), self._spec.options
        is_retry = False
        if run and run.hold and run.delivery and self._id == run.request.id:
            if run.hold.grant.stopped:
                raise Stopped  # a task that was stopped is not retried
            if is_retry := run.task is self._task and bool(self._options.get("retries")):
                self._continue(run.request, run.delivery.header, tuple(run.hold.locks))
        successor = self._as_successor(run)
        if lock_options.on_conflict == "replace" or (lock_options.folds and lock_options.unique):
            result = self._fold(is_retry)
        elif not lock_options.unique:
            result = self._deliver(is_retry)
        else:
            result = self._reserve_and_deliver(is_retry)
        if run and successor:
            run.successor = successor
        return result

    @cached_property
    def _locks(self) -> tuple[Lock, ...]:
        return self._header.given_locks or self._spec.locks(self._task, self._args, self._kwargs)

    @cached_property
    def _acquirer(self) -> AppAcquirer:
        return acquirer_of(self._task.app)

    @cached_property
    def _expires_in(self) -> float:
        expires = self._options.get("expires", self._task.expires)
        return inf if expires is None else seconds_until(self._task.app, expires)

    def _continue(self, request: Any, before: Header, locks: tuple[Lock, ...]) -> None:
        """A retry is the same trigger, with the same tags even if its arguments were changed."""
        header = self._header
        header.sender, header.sent_at = before.sender, before.sent_at
        header.has_new_id, header.goes_first = before.has_new_id, self._spec.options.ordered
        if _are_same(self._args, request.args) and _are_same(self._kwargs, request.kwargs):
            header.give_locks(locks)

    def _as_successor(self, run: Any) -> Successor | None:
        if not run or not run.hold or run.successor or spec_of(run.task).options.scope != "chain":
            return None
        request, nesting = run.request, self._options.get("replaced_task_nesting") or 0
        follows = self._id in (request.id, run.next_link_id) or nesting > (
            request.replaced_task_nesting or 0
        )
        if not follows:
            return None
        # All that it needs or nothing: to hold some tags while it waits for others could deadlock.
        held = {(lock.key, lock.shared) for lock in run.hold.locks}
        with suppress(Exception):  # it is for the worker to fail a task whose tag has no value
            if held.issuperset((lock.key, lock.shared) for lock in self._locks):
                header = self._header
                header.give_locks(self._locks)
                header.predecessor, header.goes_first = run.hold.grant.owner, True
                lifetime = self._due_in + self._acquirer.settings.unique_ttl
                owner = header.reservation_owner
                return Successor(self._locks, owner, lifetime, str(self._id), self._task.name)
        return None

    # To the broker, or to the table.

    def _deliver(self, is_retry: bool) -> Any:
        if self._spec.options.ordered and (is_retry or not self._due_in):
            try:
                return self._store(Terms(self._locks, "ordered", self._due_in, resumes=is_retry))
            except DBLockError as error:
                if not is_retry and not self._options.get("parent_id"):
                    raise
                self._warn("out of order", error)  # Celery sends these, and would drop them
        return self._to_broker()

    def _to_broker(self, **changes: Any) -> Any:
        given = self._options.get("headers") or {}
        every = {**given, **self._extra_headers, headers.NAME: str(self._header)}
        return self._publish(**{**self._options, "task_id": self._id, "headers": every, **changes})

    def _intercept(self, terms: Terms, **changes: Any) -> tuple[Any, NewWaiter]:
        """Celery builds the message as for any send, so routing, signing and signals all apply."""
        app, kept = self._task.app, []
        self._header.attempt = keys.digest(self._header.send_id)
        self._header.has_new_id &= "task_id" not in changes

        def keep(envelope: Envelope) -> None:
            queue = self._acquirer.broker.destination(envelope)
            about = {
                **envelope.headers,
                "id": changes.get("task_id", self._id),
                "task": self._task.name,
            }
            kept.append(new_waiter(app, self._acquirer.broker, envelope, queue, about, terms))

        try:
            with app.producer_or_acquire(self._options.get("producer")) as producer:
                stand_in = Interceptor(producer, keep)
                return self._to_broker(producer=stand_in, connection=None, **changes), kept[0]
        finally:
            self._header.attempt = ""

    def _store(self, terms: Terms, absorbs: bool = False) -> Any:
        result, new = self._intercept(terms)
        call = self._acquirer.manager.call
        if absorbs and (waiting := self._waiting_copy(new)):
            result, new = self._intercept(terms, task_id=waiting.task_id)
            self._note_absorbed(result, [])
        if not call(store_all, [(new, terms)]) or not absorbs:
            with suppress(OperationalError):  # the workers' poll finds it anyway
                wake.send(self._task.app, new)
        return result

    def _fold(self, is_retry: bool) -> Any:
        """A trigger that its sender stores needs no free slot to fold, or to stop a holder."""
        uses_database = has_database(self._task.app.conf) or self._spec.options.unique
        if is_retry or self._due_in or not uses_database or self._is_down():
            return self._to_broker()
        options, header = self._spec.options, self._header
        sender, sent_at = header.sender, header.sent_at
        header.sender, header.sent_at = "database", 0  # whose clock orders all senders
        absorbs = options.unique and not self._is_awaited
        policy = "unique" if absorbs else options.waiting_policy
        began = monotonic()
        try:
            terms = Terms(self._locks, policy, options.debounce, options.debounce_max)
            return self._store(terms, absorbs)
        except DBLockError as error:
            self._go_unchecked(error, began)
            header.sender, header.sent_at = sender, sent_at
            return self._to_broker()

    def _waiting_copy(self, new: NewWaiter) -> Waiter | None:
        """One whose id this send can take over, so that every sender's result is the one run's."""
        ends_in = inf if new.ends_in is None else new.ends_in
        for waiter in self._acquirer.manager.call(waiters.alike, new._replace(message=b"")):
            is_outlived = waiter.ends_at - waiter.now <= ends_in
            if waiter.policy == "unique" and is_outlived and waiter.task_id not in unique.revoked:
                return waiter
        return None

    # With a reservation.

    def _reserve_and_deliver(self, is_retry: bool) -> Any:
        lock = unique.lock_of(self._task.name, self._locks)
        self._extra_headers[headers.UNIQUE] = lock.key
        outcome, began = None, monotonic()
        try:
            outcome = None if self._is_down() else self._reserve(lock)
        except StoreUnavailable as error:
            self._go_unchecked(error, began)
        if isinstance(outcome, Row):
            return self._note_absorbed(self._task.AsyncResult(outcome.task_id), [outcome])
        try:
            return self._deliver(is_retry)
        except BaseException:
            if outcome:
                outcome.release(wait=True)
            raise

    def _reserve(self, lock: Lock) -> Hold | Row | None:
        """The reservation, the copy that absorbs this send, or None if it goes out regardless."""
        times = self._due_in, self._expires_in
        while True:
            outcome = unique.reserve(self._acquirer, self._task, lock, str(self._id), *times)
            if isinstance(outcome, Hold):
                return outcome
            if self._is_awaited:
                return None
            try:
                if unique.stand_by(
                    self._acquirer, outcome, times[1], partial(self._standby, outcome)
                ):
                    return outcome
            except DBLockError as error:
                self._warn("as a duplicate, since no standby can be stored", error)
                return None

    def _standby(self, holder: Row) -> NewWaiter:
        terms = Terms(self._locks, delay=self._due_in)
        return self._intercept(terms, task_id=holder.task_id, add_to_parent=False)[1]

    def _note_absorbed(self, result: Any, holders: list[Row]) -> Any:
        result.deduplicated, name, tag = True, self._task.name, self._locks[0].tag
        logger.info("A send of %s for %r is absorbed by %s[%s]", name, tag, name, result.id)
        if signals.lock_refused.receivers:
            about = {"task_id": result.id, "tag": tag, "holders": [row.info() for row in holders]}
            signals.lock_refused.send(self._task, outcome="deduplicated", **about)
        return result

    def _is_down(self) -> bool:
        return monotonic() < _down_until.get(self._acquirer, 0)

    def _go_unchecked(self, error: DBLockError, began: float) -> None:
        self._warn("straight to the broker", error)
        _down_until[self._acquirer] = monotonic() + min(_RESPITE, 5 * (monotonic() - began))

    def _warn(self, how: str, error: DBLockError) -> None:
        logger.warning("Sending %s %s: %s", self._task.name, how, explain(error))


def _are_same(given: Any, original: Any) -> bool:
    """By identity, since arguments need not be comparable. Celery copies only the containers."""
    if isinstance(given, dict):
        original = original or {}
        return given.keys() == original.keys() and all(v is original[k] for k, v in given.items())
    return list(map(id, given)) == list(map(id, original or ()))
