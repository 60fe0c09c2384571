"""Keeps a message that is delivered twice from running twice.

An attempt that may have a second delivery leaves a marker as it finishes, in the commit of its
release. A short one that showed no such sign leaves none, and the result backend answers for it.
"""

from datetime import datetime, timezone
from typing import Any

from celery import states
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from ..db import keys
from ..db.store import Store
from ..locks.manager import LeaseManager
from ..waiting.endings import done_life
from ..waiting.results import stored_result
from .delivery import Delivery

_LONG_RUN = 5.0  # seconds, in which a dropped connection becomes likely enough
_NO_RESULT = (states.RETRY, states.IGNORED)


def has_finished(manager: LeaseManager, task: Any, request: Any, delivery: Delivery) -> bool:
    """Whether another delivery of this attempt has. A waiter's marker was read with its row."""
    header = delivery.header
    if not delivery.may_be_outdated:
        return False
    if not delivery.reservation and manager.call(Store.read, [keys.DONE + header.attempt]):
        return True
    if not header.redelivered:
        return False  # the other delivery is the flagged one, which always leaves a marker
    stored = stored_result(task, request.id)
    # Celery records a killed run as failed even when it has the message delivered again.
    was_killed = isinstance(stored.get("result"), TimeLimitExceeded | WorkerLostError)
    if was_killed or not _is_final(task, stored.get("status")):
        return False
    return header.has_new_id or _finished_at(stored) >= header.wall_clock


def remember_start(manager: LeaseManager, task: Any, delivery: Delivery) -> None:
    """Without ``acks_late`` a waiter runs at most once, even if its row outlives its worker."""
    if delivery.reservation and not task.acks_late:
        _mark(manager, delivery)


def remember_finish(
    manager: LeaseManager, task: Any, delivery: Delivery, state: str | None, run_time: float
) -> None:
    if delivery.reservation and not task.acks_late:
        return
    is_suspect = delivery.reservation or delivery.may_have_a_copy or run_time >= _LONG_RUN
    leaves_no_result = state in _NO_RESULT
    is_finished = leaves_no_result or _is_final(task, state)
    if is_finished and (is_suspect or (leaves_no_result and task.acks_late)):
        _mark(manager, delivery)


def _mark(manager: LeaseManager, delivery: Delivery) -> None:
    manager.mark_soon(keys.DONE + delivery.header.attempt, done_life(delivery.visibility_timeout))


def _is_final(task: Any, state: str | None) -> bool:
    """A task that does not acknowledge its failures wants them delivered again."""
    if state == states.FAILURE and task.acks_late:
        return bool(getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout))
    return state in states.READY_STATES


def _finished_at(stored: Any) -> float:
    """So that the result of an earlier send with the same id is not taken for this one's."""
    done = stored.get("date_done") or datetime.fromtimestamp(0, timezone.utc)
    done = datetime.fromisoformat(done) if isinstance(done, str) else done
    return float(done.replace(tzinfo=done.tzinfo or timezone.utc).timestamp())
