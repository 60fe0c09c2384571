"""Tells a predecessor that is about to release from a rival that is still at work.

Celery sends a task's result, retry and next link before ``after_return``, so a successor can
arrive while the lock is still held.
"""

import logging
from collections import deque
from functools import cache
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded, WorkerLostError

from ..db.records import Row
from ..errors import LeaseLost
from .delivery import ignores_result

logger = logging.getLogger("celery_dblock")

# forget() erases the evidence that a task finished, so this process's next sends carry it.
FORGOTTEN_HEADER = "dblock_forgotten"
forgotten: deque[str] = deque(maxlen=4)


def is_predecessor(holder: Row, task: Any, request: Any, ask_backend: bool) -> bool:
    if not holder.running:
        return False
    if holder.finishing:
        return True
    if not holder.task_id:
        return False
    if request is not None:
        known = (request.id, request.parent_id, *(request.get(FORGOTTEN_HEADER) or ()))
        if holder.task_id in known:
            return True
    return ask_backend and has_finished(holder, task)


def has_finished(holder: Row, task: Any) -> bool:
    if holder.task_id in forgotten:
        return True
    holding_task = task if holder.task_name == task.name else task.app.tasks.get(holder.task_name)
    return stored_state(holding_task or task, holder.task_id) in states.READY_STATES


def must_announce_finish(task: Any, request: Any) -> bool:
    """Whether successors might not learn from the result backend that this run is over."""
    if request.chain or request.callbacks or request.errbacks or request.chord:
        return True
    return isinstance(task.backend, RPCBackend) and not ignores_result(task, request)


def stored_state(task: Any, task_id: str) -> str | None:
    """None if the result backend cannot say."""
    state: str | None = _stored(task, task_id).get("status")
    return state


def ran_to_its_end(task: Any, task_id: str) -> bool:
    """Celery records a killed run as failed even when it has the message delivered again."""
    stored = _stored(task, task_id)
    was_killed = isinstance(stored.get("result"), TimeLimitExceeded | WorkerLostError)
    return stored.get("status") in states.READY_STATES and not was_killed


def _stored(task: Any, task_id: str) -> Any:
    backend = task.backend
    if isinstance(backend, DisabledBackend | RPCBackend):
        return {}
    try:
        return backend.get_task_meta(task_id, cache=False)
    except (SoftTimeLimitExceeded, LeaseLost):
        raise
    except Exception as error:  # each backend has errors of its own
        logger.warning("Cannot ask the result backend about %s: %s", task_id, type(error).__name__)
        return {}


@cache
def remembering_forgets(result_class: Any) -> type:
    class AsyncResult(result_class):  # type: ignore[misc]
        def forget(self) -> None:
            if self._cache:  # set once the result has been seen to be ready
                forgotten.append(self.id)
            super().forget()

        def __reduce__(self) -> tuple[Any, ...]:
            return result_class, self.__reduce_args__()

    return AsyncResult
