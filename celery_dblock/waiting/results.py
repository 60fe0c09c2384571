"""Stores the state of a task that is not going to run, and fails the canvas around it."""

from collections.abc import Iterator
from typing import Any

from celery import states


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


def _group_members(signatures: Any, nested: bool = False) -> Iterator[str]:
    for signature in signatures:
        if not signature.get("subtask_type"):
            if nested and (task_id := signature.get("options", {}).get("task_id")):
                yield task_id
            continue
        parts = signature.get("kwargs", {})
        for inner in (parts.get("tasks"), parts.get("header"), parts.get("body")):
            yield from _group_members([inner] if isinstance(inner, dict) else inner or (), True)
