"""What the result backend knows of a task, and what it is told of one that will not run."""

import logging
from collections.abc import Iterator
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import SoftTimeLimitExceeded

from ..errors import LeaseLost

logger = logging.getLogger("celery_dblock")


def mark_unrun(app: Any, task: Any, request: Any, error: Exception) -> None:
    """``task`` is None if this process does not have it."""
    backend = (task or app).backend
    stores = not task or not ignores_result(task, request) or task.store_errors_even_if_ignored
    backend.mark_as_failure(
        request.id,
        error,
        request=request,
        store_result=bool(stores or request.chain),
        call_errbacks=False,
        state=states.REVOKED,
    )
    # Celery fails a chain's links but not the members of a group in it, and get() would hang.
    for member in _group_members(request.chain or ()):
        about = type(request)(id=member, reply_to=request.reply_to)
        backend.store_result(member, error, states.REVOKED, request=about)


def ignores_result(task: Any, request: Any) -> bool:
    asked = vars(request).get("ignore_result")
    return bool(task.ignore_result if asked is None else asked)


def stored_result(task_or_app: Any, task_id: str) -> Any:
    """Empty if the result backend cannot say."""
    backend = task_or_app.backend
    if isinstance(backend, DisabledBackend | RPCBackend):
        return {}
    try:
        return backend.get_task_meta(task_id, cache=False)
    except (SoftTimeLimitExceeded, LeaseLost):
        raise
    except Exception as error:  # each backend has errors of its own
        logger.warning("Cannot ask the result backend about %s: %s", task_id, type(error).__name__)
        return {}


def _group_members(signatures: Any, nested: bool = False) -> Iterator[str]:
    for signature in signatures:
        if not signature.get("subtask_type"):
            if nested and (task_id := signature.get("options", {}).get("task_id")):
                yield task_id
            continue
        parts = signature.get("kwargs", {})
        for inner in (parts.get("tasks"), parts.get("header"), parts.get("body")):
            yield from _group_members([inner] if isinstance(inner, dict) else inner or (), True)
