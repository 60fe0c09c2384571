"""A locked task's message as the worker's main process sees it."""

import itertools
import threading
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from celery.exceptions import WorkerLostError
from kombu.asynchronous import get_event_loop
from kombu.serialization import registry  # type: ignore[attr-defined]
from kombu.utils.imports import symbol_by_name

from .delivery import NOTES_HEADER, RECEIPT_HEADER, SERIALIZER_HEADER, Skipped
from .spec import spec_of

_numbers = itertools.count(1)
_receipts: WeakValueDictionary[int, "_Receipt"] = WeakValueDictionary()


class _Receipt:
    """Holds back a waiter's early acknowledgement until its body starts.

    Celery acknowledges a message as it enters the pool, so a kill would lose a waiter that was
    only looking at its lock. Once the body has started, the task runs at most once, as before.
    """

    def __init__(self, acknowledge: Callable[..., None]) -> None:
        self.number = next(_numbers)
        self.is_held = True
        self._acknowledge = acknowledge
        self._wanted: list[tuple[Any, ...]] = []
        _receipts[self.number] = self

    def acknowledge(self, *args: Any) -> None:
        self._wanted.append(args)
        if not self.is_held:
            self.let_go()

    def let_go(self) -> None:
        self.is_held = False
        try:
            args = self._wanted.pop()
        except IndexError:
            return
        self._acknowledge(*args)

    def cancel(self) -> None:
        self.is_held = False
        self._wanted.clear()

    def keep_loop_awake(self, rounds_to_go: int = 2) -> None:
        """Before kombu 5.7, the event loop sleeps through what another thread asks of it."""
        if rounds_to_go and (loop := get_event_loop()):
            loop.call_later(0.02, self.keep_loop_awake, rounds_to_go - (not self.is_held))


def body_started(receipt_number: int) -> None:
    if receipt := _receipts.get(receipt_number):
        receipt.let_go()


@cache
def request_class(base: Any) -> type:
    """On top of the task's own Request class."""
    base = symbol_by_name(base)
    if getattr(base, "_knows_locks", False):
        return base  # type: ignore[no-any-return]

    class LockedRequest(base):  # type: ignore[misc]
        _knows_locks = True
        _receipt: _Receipt | None = None

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            notes = self.request_dict.get(NOTES_HEADER)
            self.request_dict.pop(RECEIPT_HEADER, None)
            if self.eta and isinstance(notes, Mapping):
                # The requeuing worker's clock may be ahead of this one's.
                delay = timedelta(milliseconds=notes.get("delay_ms", 0))
                self._eta = min(self.eta, datetime.now(timezone.utc) + delay)
            if not self.task.acks_late and (notes or spec_of(self.task).options.may_wait):
                self._hold_acknowledgement()
            serializer = registry.type_to_name.get(self.content_type)
            if serializer != self.task.serializer:
                self.request_dict[SERIALIZER_HEADER] = serializer

        def _hold_acknowledgement(self) -> None:
            self._receipt = receipt = _Receipt(self.on_ack)
            self._on_ack = receipt.acknowledge
            self.request_dict[RECEIPT_HEADER] = receipt.number
            on_success = self.on_success  # type: ignore[has-type]

            def on_return(*args: Any, **kwargs: Any) -> Any:
                receipt.let_go()
                return on_success(*args, **kwargs)

            self.on_success = on_return  # on the instance: Celery's subclass skips super()

        def on_accepted(self, *args: Any, **kwargs: Any) -> Any:
            if self._receipt and threading.current_thread() is threading.main_thread():
                self._receipt.keep_loop_awake()
            return super().on_accepted(*args, **kwargs)

        def _let_go(self) -> None:
            if self._receipt:
                self._receipt.let_go()

        def _announce_revoked(self, *args: Any, **kwargs: Any) -> Any:
            self._let_go()
            return super()._announce_revoked(*args, **kwargs)

        def on_timeout(self, soft: bool, timeout: float) -> Any:
            if not soft:
                self._let_go()
            return super().on_timeout(soft, timeout)

        def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
            if issubclass(exc_info.type, Skipped):
                self.send_event("task-revoked", terminated=False, signum=None, expired=False)
            receipt = self._receipt
            # Only once, in case it is this message that kills its process.
            lost = issubclass(exc_info.type, WorkerLostError)
            if lost and receipt and receipt.is_held and not self.delivery_info["redelivered"]:
                from celery.worker.state import task_ready  # only workers need this module

                receipt.cancel()
                task_ready(self)
                self.acknowledged = False
                return self.reject(requeue=True)
            self._let_go()
            return super().on_failure(exc_info, *args, **kwargs)

    return LockedRequest
