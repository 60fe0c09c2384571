"""Every patch of Celery, and every use of a name that Celery or kombu keeps private."""

import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from celery import Task
from celery._state import get_current_app, get_current_worker_task
from celery.app import control, utils
from celery.utils.functional import maybe_list


def running_task() -> Any:
    """The task that the worker is running here, even from inside a direct call of another."""
    return get_current_worker_task()


def current_app() -> Any:
    """The app itself. Celery's proxy would lead to another app on another thread."""
    return get_current_app()


def on_task_class(callback: Callable[[Any], None]) -> None:
    """A decorator below ``@app.task`` sees only a function, and Celery has no hook for the rest."""
    base: Any = Task
    earlier = vars(base).get("__init_subclass__")

    def init_subclass(cls: Any, /, **kwargs: Any) -> None:
        inherited = earlier.__get__(None, cls) if earlier else super(base, cls).__init_subclass__
        inherited(**kwargs)
        callback(cls)

    base.__init_subclass__ = classmethod(init_subclass)


def hide_settings(pattern: str) -> None:
    """``celery report`` and ``inspect conf`` print every setting that Celery's pattern misses."""
    module: Any = utils
    hidden = module.HIDDEN_SETTINGS
    module.HIDDEN_SETTINGS = re.compile(f"{hidden.pattern}|{pattern}", hidden.flags)


def on_revoke_sent(callback: Callable[[Iterable[str]], None]) -> None:
    """A revoke is a broadcast with no signal, and the sender's next send can overtake it."""
    revoke = control.Control.revoke

    @wraps(revoke)
    def revoke_and_report(self: Any, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        callback(maybe_list(task_id) or ())
        return revoke(self, task_id, *args, **kwargs)

    control.Control.revoke = revoke_and_report  # type: ignore[method-assign]


def on_revoke_received(callback: Callable[[Any, Iterable[str], Any], None]) -> None:
    """Calls back with the consumer, ids and stamps. A worker signals only for messages it holds."""
    from celery.worker.control import Panel

    def report(name: str, argument: str) -> None:
        command = Panel.data[name]

        def run_and_report(state: Any, **arguments: Any) -> Any:
            given = arguments.get(argument)
            ids, stamps = ((), given) if argument == "headers" else (maybe_list(given), {})
            callback(state.consumer, ids or (), stamps)
            return command(state, **arguments)

        Panel.data[name] = run_and_report

    report("revoke", "task_id")
    report("terminate", "task_id")
    report("revoke_by_stamped_headers", "headers")


def queue_of_consumer_tag(task_consumer: Any, tag: str) -> str | None:
    """An AMQP delivery names its consumer, but not its queue."""
    return next((name for name, its in task_consumer._active_tags.items() if its == tag), None)


def context_of(request: Any) -> Any:
    """A worker's request in the form that a result backend takes."""
    return request._context


def is_known_to_be_ready(result: Any) -> bool:
    """Whether ``get()`` or ``ready()`` has seen it finished. To ask again would cost a query."""
    return bool(result._cache)
