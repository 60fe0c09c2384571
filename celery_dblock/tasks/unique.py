"""``unique=True``: a reservation row names the task's queued or running copy."""

import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from celery._state import get_current_worker_task
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.utils.uuid import uuid

from ..db import keys
from ..db.records import LockRequest
from ..db.store import Store
from ..errors import DBLockError, StoreUnavailable
from ..locks.lease import Lease
from .apps import AppAcquirer, acquirer_of
from .succession import has_finished

logger = logging.getLogger("celery_dblock")

_HEADER = "dblock_reservation"
# With any of these, somebody depends on this very message, as every part of a canvas does.
_AWAITED = ("task_id", "link", "link_error", "chain", "chord", "group_id", "parent_id")
# After a failure, sends go out unchecked for a while, and do not each wait for a timeout.
_RESPITE = 5.0
_down_until: WeakKeyDictionary[AppAcquirer, float] = WeakKeyDictionary()


def send(task: Any, tag: str, options: dict[str, Any], publish: Callable[..., Any]) -> Any:
    acquirer = acquirer_of(task.app)
    key = _key(task.name, tag)
    awaited = any(options.get(name) for name in _AWAITED)
    task_id = options.get("task_id") or uuid()
    outcome = None
    if monotonic() > _down_until.get(acquirer, 0):
        began = monotonic()
        try:
            outcome = _reserve(
                acquirer, task, key, tag, str(task_id), _lifetime(acquirer, task, options)
            )
        except StoreUnavailable as error:
            logger.warning("Sending %s without checking for a duplicate: %s", task.name, error)
            _down_until[acquirer] = monotonic() + min(_RESPITE, 5 * (monotonic() - began))
    if isinstance(outcome, str) and not awaited:
        return task.AsyncResult(outcome)
    headers = {**(options.get("headers") or {}), _HEADER: key}
    try:
        return publish(**{**options, "task_id": task_id, "headers": headers})
    except BaseException:
        if isinstance(outcome, Lease):
            outcome.release()
        raise


def hold_while_running(acquirer: AppAcquirer, lock: LockRequest, request: Any) -> list[Lease]:
    """From here on the reservation is a lease, and ends with the run however that ends."""
    key = request.get(_HEADER) or _key(lock.task_name, lock.tag)
    claim = acquirer.claim(
        key,
        lock.tag,
        lock.ttl,
        task_id=lock.task_id,
        task_name=lock.task_name,
        displaces="own_task",
    )
    outcome = acquirer.acquire(claim)
    return [outcome] if isinstance(outcome, Lease) else []


def end(task: Any, request: Any, *, wait: bool) -> None:
    """For a copy that ends without having run."""
    if key := request.get(_HEADER):
        with suppress(DBLockError):
            manager = acquirer_of(task.app).manager
            (manager.call if wait else manager.send)(Store.end_reservation, key, str(request.id))


def _reserve(
    acquirer: AppAcquirer, task: Any, key: str, tag: str, task_id: str, ttl: float
) -> Lease | str:
    """The reservation, or the id of the copy that has it."""
    running = get_current_worker_task()
    sender_id = running.request.id if running else None
    displaces = "own_task" if task_id == sender_id else "nobody"  # a retry inherits it
    while True:
        claim = acquirer.claim(
            key, tag, ttl, renew=False, task_id=task_id, task_name=task.name, displaces=displaces
        )
        outcome = acquirer.acquire(claim)
        if isinstance(outcome, Lease):
            return outcome
        (holder,) = outcome
        if not (holder.finishing or holder.task_id == sender_id or has_finished(holder, task)):
            return holder.task_id
        acquirer.manager.call(Store.end_reservation, key, holder.task_id)


def _key(task_name: str, tag: str) -> str:
    # By task too: one task must not be dropped because another shares its tag.
    return keys.make(tag, keys.UNIQUE, keys.digest(task_name))


def _lifetime(acquirer: AppAcquirer, task: Any, options: dict[str, Any]) -> float:
    start = _seconds_until(task, options.get("countdown") or options.get("eta") or 0)
    lifetime = max(start, 0) + acquirer.settings.unique_ttl
    expires = options.get("expires", task.expires)
    return lifetime if expires is None else max(min(lifetime, _seconds_until(task, expires)), 1e-3)


def _seconds_until(task: Any, moment: Any) -> float:
    if isinstance(moment, str):
        moment = maybe_iso8601(moment)
    if isinstance(moment, datetime):
        moment = maybe_make_aware(moment, task.app.timezone) - datetime.now(timezone.utc)
    return moment.total_seconds() if isinstance(moment, timedelta) else float(moment)
