"""Tells a predecessor that is about to release from a rival that is still at work.

Celery sends a task's result, retry and next link before ``after_return``, so a successor can
arrive while the lock is still held.
"""

from collections import deque
from collections.abc import Collection
from typing import Any

from celery import states
from celery.backends.rpc import RPCBackend

from ..db.records import Row
from ..waiting.results import ignores_result, stored_result

# forget() erases the evidence that a task finished, so this process's next sends carry it.
forgotten: deque[str] = deque(maxlen=4)


def is_predecessor(holder: Row, task: Any, known_ids: Collection[str], ask_backend: bool) -> bool:
    if holder.finishing or (holder.task_id and holder.task_id in known_ids):
        return True
    return bool(holder.task_id) and ask_backend and has_finished(holder, task)


def has_finished(holder: Row, task: Any) -> bool:
    if holder.task_id in forgotten:
        return True
    holding_task = task if holder.task_name == task.name else task.app.tasks.get(holder.task_name)
    return stored_result(holding_task or task, holder.task_id).get("status") in states.READY_STATES


def must_announce_finish(task: Any, request: Any) -> bool:
    """Whether successors might not learn from the result backend that this run is over."""
    if request.chain or request.callbacks or request.errbacks or request.chord:
        return True
    return isinstance(task.backend, RPCBackend) and not ignores_result(task, request)
