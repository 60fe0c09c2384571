"""The message behind a run: putting it back on the broker, or ending it unrun."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from celery import states

from ..errors import LockHeld
from .endings import Skipped
from .postponing import postpone

NOTES_HEADER = "dblock_notes"
# These two pass from the worker's main process to the run, and never over the broker.
RECEIPT_HEADER = "dblock_receipt"
SERIALIZER_HEADER = "dblock_serializer"
_DEAD_LETTER_HEADER = re.compile(r"x-(first-|last-)?death")


@dataclass
class Notes:
    """What a requeued copy remembers. Numbers are whole, since AMQP headers have no long floats."""

    delay_ms: int = 0
    waited_ms: int = 0
    setbacks: int = 0
    redelivered: bool = False
    is_twin: bool = False  # it met a running copy of itself
    was_unfinished: bool = False  # so a result under its id can only be another copy's
    is_waiter: bool = False  # coalesced triggers rely on it
    ticket: str = ""
    due: str = ""
    left_marked: bool = False

    @classmethod
    def take_from(cls, request: Any) -> "Notes":
        """Removes them, so that a retry or replacement starts afresh."""
        headers = request.headers or {}
        headers.pop(RECEIPT_HEADER, None)
        headers.pop(SERIALIZER_HEADER, None)
        given = headers.pop(NOTES_HEADER, None) or getattr(request, NOTES_HEADER, None)
        notes = cls()
        if isinstance(given, Mapping):
            for name in [name for name in headers if _DEAD_LETTER_HEADER.match(name)]:
                del headers[name]  # left by its wait in RabbitMQ, which may take them for a loop
            notes = cls(**{f.name: given[f.name] for f in fields(cls) if f.name in given})
        notes.redelivered |= bool((request.delivery_info or {}).get("redelivered"))
        return notes


def requeue(task: Any, request: Any, notes: Notes, delay: float) -> None:
    """Unlike a retry, this writes no state, which could overwrite a running twin's."""
    notes.delay_ms = round(delay * 1000)
    notes.waited_ms += notes.delay_ms
    message = task.signature_from_request(request)
    headers = message.options.get("headers") or {}
    message.options["headers"] = {**headers, NOTES_HEADER: vars(notes)}
    # A retry would drop these. Senders use the first two to hide secrets.
    kept = {"argsrepr": "argsrepr", "kwargsrepr": "kwargsrepr", "serializer": SERIALIZER_HEADER}
    for option, source in kept.items():
        if value := request.get(source):
            message.options[option] = value
    postpone(message, request.delivery_info or {}, delay)


def skip(task: Any, request: Any, reason: str) -> NoReturn:
    error = LockHeld(reason)
    backend = task.backend
    if not request.is_eager or task.store_eager_result:
        store = not ignores_result(task, request) or task.store_errors_even_if_ignored
        backend.mark_as_failure(
            request.id,
            error,
            request=request,
            store_result=bool(store or request.chain),
            call_errbacks=False,
            state=states.REVOKED,
        )
        # Celery fails a chain's links but not the members of a group in it, and get() would hang.
        for member in _group_members(request.chain or ()):
            backend.store_result(member, error, states.REVOKED, request=_about(request, member))
    raise Skipped(reason)


def ignores_result(task: Any, request: Any) -> bool:
    asked = vars(request).get("ignore_result")
    return bool(task.ignore_result if asked is None else asked)


def _about(request: Any, task_id: str) -> Any:
    return type(request)(id=task_id, reply_to=request.reply_to)


def _group_members(signatures: Any, nested: bool = False) -> Iterator[str]:
    for signature in signatures:
        if not signature.get("subtask_type"):
            if nested and (task_id := signature.get("options", {}).get("task_id")):
                yield task_id
            continue
        parts = signature.get("kwargs", {})
        for inner in (parts.get("tasks"), parts.get("header"), parts.get("body")):
            yield from _group_members([inner] if isinstance(inner, dict) else inner or (), True)
