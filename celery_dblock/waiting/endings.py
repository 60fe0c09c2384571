"""Finishes the waiters that have expired, were revoked, cancelled or superseded, or stood by."""

import logging
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from celery.signals import task_revoked
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.utils.uuid import uuid

from .. import signals
from ..db import keys, polling, waiters
from ..db.lanes import CANCELLED, EXPIRED, RESEND, RESEND_AS_NEW, SUPERSEDED, Waiter
from ..db.records import FOR_MESSAGE, FOR_WAITER, Lock, LockRequest, as_microseconds
from ..db.store import Store, batches
from ..errors import LockHeld
from ..locks.acquirer import Acquirer
from ..locks.lease import Hold
from ..values import DEFAULT_TTL
from . import headers
from .broker import Broker
from .headers import Header
from .messages import Envelope, LocalMessage
from .results import mark_unrun, stored_result

logger = logging.getLogger("celery_dblock")

_MEMORY = 3 * 3600  # as long as a worker remembers a revoke


def done_life(visibility_timeout: float) -> float:
    """How long to remember that an attempt is done, in case its message is delivered again."""
    return visibility_timeout + _MEMORY


def claim_request(acquirer: Acquirer, attempt: str, ttl: float, task_id: str = "") -> LockRequest:
    return acquirer.request((Lock(keys.CLAIM + attempt, ""),), ttl, task_id=task_id)


def cancel(acquirer: Acquirer, chosen: Sequence[Waiter]) -> None:
    """They leave the queue now. ``Endings`` stores their states, here or in a worker."""
    call, task_ids = acquirer.manager.call, sorted({waiter.task_id for waiter in chosen})
    call(waiters.end, [waiter.attempt for waiter in chosen], CANCELLED)
    for batch in batches(task_ids, 500):
        call(waiters.remove_standbys, batch)
        call(Store.end_reservations, batch, kinds=(FOR_MESSAGE, FOR_WAITER))


class Endings:
    def __init__(self, app: Any, acquirer: Acquirer, broker: Broker, consumer: Any = None) -> None:
        self._app = app
        self._acquirer = acquirer
        self._broker = broker
        self._consumer = consumer

    def finish(self, broker_names: Collection[str]) -> int:
        """Finish a batch, and count it. Those that somebody else has claimed are left to them."""
        acquirer, call = self._acquirer, self._acquirer.manager.call
        if not (attempts := call(polling.ended, broker_names)):
            return 0
        claims = acquirer.acquire_each([claim_request(acquirer, a, DEFAULT_TTL) for a in attempts])
        mine = {a: c for a, c in zip(attempts, claims, strict=True) if isinstance(c, Hold)}
        finished: dict[str, bool] = {}
        with ExitStack() as cleanup:
            for claim in mine.values():
                cleanup.callback(claim.release, wait=False)
            cleanup.callback(self._remove, finished)
            for attempt, claim in mine.items():
                found = call(waiters.fetch, attempt)
                try:
                    if not found or (found[0].ends_at <= found[0].now and self._finish(*found)):
                        finished[attempt] = bool(found and found[0].ending != SUPERSEDED)
                except Exception:  # each result backend and broker has errors of its own
                    logger.exception("Cannot finish a waiter, and will try again in a minute")
                    claim.forget()  # once it lapses; until then, it holds up no other
        return len(mine)

    def _fail(self, waiter: Waiter, message: LocalMessage, error: Exception) -> None:
        task, request = self._app.tasks.get(waiter.task_name), _request(waiter, message)
        mark_unrun(self._app, task, request, error)
        how = {"terminated": False, "signum": None, "expired": waiter.ending == EXPIRED}
        if events := self._consumer and self._consumer.event_dispatcher:
            events.send("task-revoked", uuid=waiter.task_id, **how)
        if task:
            task_revoked.send(task, request=request, **how)

    def _finish(self, waiter: Waiter, data: bytes) -> bool:
        envelope, name = Envelope.unpack(data), f"{waiter.task_name}[{waiter.task_id}]"
        if waiter.ending in (RESEND, RESEND_AS_NEW):
            return self._resend(waiter, envelope)
        error: Exception = TaskRevokedError(waiter.ending)
        if waiter.ending == SUPERSEDED:
            error = LockHeld(f"{waiter.tag!r} will be run by a newer copy")
            logger.info("Task %s skipped: %s", name, error)
            if task := self._app.tasks.get(waiter.task_name):
                about = {"task_id": waiter.task_id, "tag": waiter.tag, "holders": []}
                signals.lock_refused.send(task, outcome="skipped", **about)
        else:
            logger.info("Task %s was %s while it waited for %r", name, waiter.ending, waiter.tag)
        self._fail(waiter, LocalMessage(self._app, envelope), error)
        return True

    def _resend(self, waiter: Waiter, envelope: Envelope) -> bool:
        """Publish an absorbed send, unless the copy that absorbed it may still run, or has."""
        call, header = self._acquirer.manager.call, Header.read(envelope.headers)
        revoked = self._consumer.controller.state.revoked if self._consumer else ()
        changes = {}
        if waiter.ending == RESEND_AS_NEW or waiter.task_id in revoked:
            changes["id"] = uuid()
        else:
            for row in call(Store.read, [envelope.headers[headers.UNIQUE]]):
                if row.running and row.task_id == waiter.task_id:
                    call(waiters.reschedule, waiter.attempt, ends_at=row.expires_at)
                    return False
            if any(copy.ending == EXPIRED for copy in call(waiters.of_tasks, [waiter.task_id])):
                later = waiter.now + as_microseconds(DEFAULT_TTL)  # that copy is itself a waiter
                call(waiters.reschedule, waiter.attempt, ends_at=later)
                return False
            if stored_result(self._app, waiter.task_id).get("status") == states.SUCCESS:
                return True
        logger.warning(
            "Sending %s[%s], since the copy that absorbed it never finished",
            *(waiter.task_name, changes.get("id", waiter.task_id)),
        )
        header.attempt, header.delay = "", max(0, waiter.due_at - waiter.now) / 1e6
        self._broker.publish(envelope.with_header(header, **changes), waiter.queue)
        return True

    def _remove(self, finished: dict[str, bool]) -> None:
        """A marker keeps a duplicate delivery from bringing a cancelled waiter back."""
        life, call = done_life(self._broker.visibility_timeout), self._acquirer.manager.call
        call(Store.mark, {keys.DONE + attempt: life for attempt, mark in finished.items() if mark})
        call(waiters.remove, list(finished))


def _request(waiter: Waiter, message: Any) -> Context:
    """What Celery would give the task, as far as this app may decode it."""
    try:
        body = message.decode()
    except (ContentDisallowed, DecodeError):
        body = (), {}, {}
    args, kwargs, embed = (body["args"], body["kwargs"], body) if isinstance(body, dict) else body
    known = {**message.headers, **(embed or {}), "id": waiter.task_id, "task": waiter.task_name}
    known |= {name: message.properties.get(name) for name in ("reply_to", "correlation_id")}
    return Context(known, args=args, kwargs=kwargs, delivery_info=message.delivery_info)
