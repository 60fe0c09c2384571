"""What runs and the keeper report to the worker's main process."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..locks.manager import Event

# By the event's name. The worker's bootstep fills it.
handlers: dict[str, list[Callable[[Any], None]]] = {"started": [], "released": [], "stopped": []}


def receive(event: Event) -> None:
    for name, value in event.items():
        for handler in handlers[name]:
            handler(value)


def worker_state() -> Any:
    return import_module("celery.worker.state")  # only workers need this module


def is_terminating() -> bool:
    """In a cold shutdown, whatever has not started goes back to the broker."""
    exit_code = worker_state().should_terminate
    return exit_code is not None and exit_code is not False
