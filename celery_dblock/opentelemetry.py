"""Exports the lock signals as metrics. Needs ``celery-dblock[opentelemetry]``."""

from typing import Any

from opentelemetry.metrics import MeterProvider, get_meter

from . import signals

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 30, 120, 600, 3600)


def instrument(meter_provider: MeterProvider | None = None) -> None:
    """Call once, where the app is made. Labels hold the task's name and never the tag."""
    meter = get_meter("celery_dblock", meter_provider=meter_provider)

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

        signal = getattr(signals, f"lock_{event}")
        signal.disconnect(dispatch_uid=__name__)
        signal.connect(receive, weak=False, dispatch_uid=__name__)

    for event in ("acquired", "refused", "released", "lost"):
        export(event)
