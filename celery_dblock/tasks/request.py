"""A locked task's message as the worker's main process sees it.

Celery acknowledges a message as it enters the pool, so a kill would lose a waiter that was only
looking at its lock. Such a message goes to the pool with a receipt instead, and is acknowledged
once its run has sent that back: as the body starts, or after a requeue.
"""

import itertools
import threading
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from functools import cache, partial
from importlib import import_module
from typing import Any

from celery.exceptions import WorkerLostError
from kombu.asynchronous import get_event_loop
from kombu.serialization import registry  # type: ignore[attr-defined]
from kombu.utils.imports import symbol_by_name

from .delivery import NOTES_HEADER, RECEIPT_HEADER, SERIALIZER_HEADER
from .endings import Skipped
from .spec import spec_of

_numbers = itertools.count(1)
# These outlive the pool's own records: a shutdown forgets a job that a child is yet to run.
_awaiting_receipt: dict[int, Any] = {}


def receive_receipt(number: int) -> None:
    if request := _awaiting_receipt.pop(number, None):
        request._acknowledge_now()


def is_terminating() -> bool:
    """In a cold shutdown, whatever has no receipt yet goes back to the broker."""
    exit_code = _worker_state().should_terminate
    return exit_code is not None and exit_code is not False


def _worker_state() -> Any:
    return import_module("celery.worker.state")  # only workers need this module


def _keep_loop_awake(number: int, rounds_to_go: int = 2) -> None:
    """Before kombu 5.7, the event loop sleeps through what another thread asks of it."""
    if rounds_to_go and (loop := get_event_loop()):
        rounds_to_go -= number not in _awaiting_receipt
        loop.call_later(0.02, _keep_loop_awake, number, rounds_to_go)


@cache
def request_class(base: Any) -> type:
    """On top of the task's own Request class."""
    base = symbol_by_name(base)
    if getattr(base, "_knows_locks", False):
        return base  # type: ignore[no-any-return]

    class LockedRequest(base):  # type: ignore[misc]
        _knows_locks = True
        _receipt = 0
        _is_cancelled = False

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            headers, task = self.request_dict, self.task
            notes = headers.get(NOTES_HEADER)
            headers.pop(RECEIPT_HEADER, None)
            if isinstance(notes, Mapping) and self.eta:
                # The requeuing worker's clock may be ahead of this one's.
                delay = timedelta(milliseconds=notes.get("delay_ms", 0))
                self._eta = min(self.eta, datetime.now(timezone.utc) + delay)
            if not task.acks_late and (notes or spec_of(task).options.may_wait):
                # On the instance, since Celery's subclass has these two and skips super().
                self.execute_using_pool = partial(self._with_receipt, self.execute_using_pool)  # type: ignore[has-type]
                self.on_success = partial(self._on_return, self.on_success)  # type: ignore[has-type]
            serializer = registry.type_to_name.get(self.content_type)
            if serializer != task.serializer:
                headers[SERIALIZER_HEADER] = serializer

        def _with_receipt(self, execute: Any, *args: Any, **kwargs: Any) -> Any:
            self._receipt = self.request_dict[RECEIPT_HEADER] = next(_numbers)
            _awaiting_receipt[self._receipt] = self
            return execute(*args, **kwargs)

        def _on_return(self, on_success: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._goes_back():
                receive_receipt(self._receipt)
            return on_success(*args, **kwargs)

        def _goes_back(self) -> bool:
            return self._receipt in _awaiting_receipt and (self._is_cancelled or is_terminating())

        def _acknowledge_now(self) -> None:
            super().acknowledge()

        def acknowledge(self) -> None:
            if not self._receipt:
                super().acknowledge()

        def on_accepted(self, *args: Any, **kwargs: Any) -> Any:
            if self._receipt and threading.current_thread() is threading.main_thread():
                _keep_loop_awake(self._receipt)
            return super().on_accepted(*args, **kwargs)

        def _announce_revoked(self, *args: Any, **kwargs: Any) -> Any:
            receive_receipt(self._receipt)
            return super()._announce_revoked(*args, **kwargs)

        def cancel(self, *args: Any, **kwargs: Any) -> None:
            self._is_cancelled = True
            try:
                super().cancel(*args, **kwargs)
            except NotImplementedError:  # the solo pool's, which would fail the waiter
                if not self._goes_back():
                    raise

        def on_timeout(self, soft: bool, timeout: float) -> Any:
            if not soft:
                receive_receipt(self._receipt)
            return super().on_timeout(soft, timeout)

        def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
            if issubclass(exc_info.type, Skipped):
                self.send_event("task-revoked", terminated=False, signum=None, expired=False)
            if self._goes_back():
                return _worker_state().task_ready(self)
            # Only once, in case it is this message that kills its process.
            may_return = not self.delivery_info["redelivered"]
            lost = issubclass(exc_info.type, WorkerLostError | SystemExit)
            if lost and may_return and _awaiting_receipt.pop(self._receipt, None):
                _worker_state().task_ready(self)
                return self.reject(requeue=True)
            receive_receipt(self._receipt)
            return super().on_failure(exc_info, *args, **kwargs)

    return LockedRequest
