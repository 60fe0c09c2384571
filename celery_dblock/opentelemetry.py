"""Exports metrics, and notes each lock on its task's span. Needs the ``opentelemetry`` extra."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from celery.signals import beat_init, worker_init
from opentelemetry.metrics import Meter, MeterProvider, Observation, get_meter
from opentelemetry.trace import get_current_span

from . import compat, signals
from .db import backlog
from .errors import ConfigurationError, StoreUnavailable
from .tasks.apps import acquirer_of

if TYPE_CHECKING:
    from celery import Celery

logger = logging.getLogger("celery_dblock")

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 30, 120, 600, 3600)


def instrument(
    meter_provider: MeterProvider | None = None, app: "Celery[Any] | None" = None
) -> None:
    """Call once, where the app is made. Labels hold the task's name and never the tag.

    The gauges count the waiters of ``app``: by default the current app, or that of the worker.
    """
    meter = get_meter("celery_dblock", meter_provider=meter_provider)
    _export_signals(meter)
    _gauges.app = app or compat.current_app()
    for name, unit, description, field in (
        ("dblock.waiters", "{task}", "Tasks that wait for a lock", "size"),
        ("dblock.waiters.oldest_wait", "s", "Time that the oldest has waited", "longest_wait"),
    ):
        meter.create_observable_gauge(name, [partial(_gauges.observe, field)], unit, description)
    if not app:
        worker_init.connect(_gauges.follow)
        beat_init.connect(_gauges.follow)


def _export_signals(meter: Meter) -> None:
    def histogram(name: str, description: str) -> Any:
        return meter.create_histogram(
            name, "s", description, explicit_bucket_boundaries_advisory=_BUCKETS
        )

    wait_time = histogram("dblock.wait.duration", "Time from a task's arrival to its lock")
    hold_time = histogram("dblock.hold.duration", "Time that a task held its lock")

    def export(event: str) -> None:
        counter = meter.create_counter(f"dblock.{event}", "{lock}", f"Locks {event}")

        def receive(sender: Any, **details: Any) -> None:
            labels = {"task": sender.name}
            counter.add(
                1, labels | {"outcome": details["outcome"]} if "outcome" in details else labels
            )
            if "waited" in details:
                wait_time.record(details["waited"], labels)
            if "held" in details:
                hold_time.record(details["held"], labels)
            _note_on_span(sender, details.get("outcome", event), details)

        signal = getattr(signals, f"lock_{event}")
        signal.disconnect(dispatch_uid=__name__)
        signal.connect(receive, weak=False, dispatch_uid=__name__)

    for event in ("acquired", "refused", "released", "lost"):
        export(event)


def _note_on_span(task: Any, outcome: str, details: dict[str, Any]) -> None:
    """During a send or a direct call, the current span is the caller's."""
    is_own_span = details["task_id"] and details["task_id"] == task.request.id
    if is_own_span and outcome not in ("released", "deduplicated"):
        span = get_current_span()
        span.set_attribute("dblock.outcome", outcome)
        if "waited" in details:
            span.set_attribute("dblock.wait.duration", details["waited"])


class _Gauges:
    def __init__(self) -> None:
        self.app: Any = None  # Celery's current app is not set on the exporter's thread
        self._seen: WeakKeyDictionary[Any, set[tuple[str, str]]] = WeakKeyDictionary()

    def follow(self, sender: Any, **_: Any) -> None:
        self.app = sender.app

    def observe(self, field: str, _options: object) -> Iterator[Observation]:
        """An empty queue is reported as zero, and one that cannot be read is not reported."""
        try:
            found = acquirer_of(self.app).manager.call(backlog.recent_survey)
        except ConfigurationError as error:  # such as a missing table, which is no news
            logger.debug("Cannot count the waiters: %s", error)
            return
        except StoreUnavailable as error:
            logger.warning("Cannot count the waiters: %s", error)
            return
        values = {(each.task_name, each.queue): getattr(each, field) for each in found}
        seen = self._seen[self.app] = self._seen.get(self.app, set()) | values.keys()
        for task, queue in seen:
            yield Observation(values.get((task, queue), 0), {"task": task, "queue": queue})
        if not seen:
            yield Observation(0)


_gauges = _Gauges()
