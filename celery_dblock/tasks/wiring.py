"""Wraps the lock around a task class as the class is made.

The lock wraps ``run`` itself: a base class can override ``__call__`` without calling ``super()``,
as Flask's does, and ``autoretry_for`` sees only what ``run`` raises.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from celery import Task, current_app, states
from celery.result import EagerResult
from celery.signals import before_task_publish

from .. import compat
from ..errors import ConfigurationError
from ..waiting import headers
from .outcomes import Skipped
from .request import request_class
from .run import end_run, run_locked
from .sending import Send
from .spec import DECLARATION, Spec, is_locked, naming, options_of, spec_of
from .status import lock_status
from .succession import forgotten

_is_locked_by_name: dict[str, bool] = {}


def require_plain_function(body: Callable[..., Any]) -> None:
    tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(body) for test in tests):
        raise ConfigurationError(
            "the body of an async or generator function would run after the release; "
            "run it to its end inside a plain function"
        )


def _on_task_class(cls: Any) -> None:
    name = getattr(cls, "name", None)
    with naming(name or cls.__qualname__):
        _wrap_class(cls)
    if isinstance(name, str):
        _is_locked_by_name[name] = _is_locked_by_name.get(name) or is_locked(cls)


@before_task_publish.connect
def _stamp(sender: str, **message: Any) -> None:
    """``send_task`` may name a locked task that this process does not have."""
    given = message["headers"]
    if _is_locked_by_name.get(sender, True) and headers.NAME not in given:
        due_in = headers.seconds_until(current_app, given.get("eta"))
        given[headers.NAME] = str(headers.Header.new(max(0, due_in)))


def _wrap_class(cls: Any) -> None:
    body = _as_written(cls, "run")
    function = inspect.unwrap(getattr(body, "__func__", body), stop=is_locked)
    if is_locked(function):
        setattr(cls, DECLARATION, getattr(function, DECLARATION))
    if not is_locked(cls):
        if {"lock_tag", "lock_on_conflict"} & vars(cls).keys() and vars(cls).get("_decorated"):
            raise ConfigurationError("lock options do nothing without base=SingleInstanceTask")
        return
    options = options_of(cls)
    if body is Task.run:
        return  # a base class: its tasks are wrapped as they come
    require_plain_function(getattr(body, "__func__", body))
    Spec(options, body.__get__(cls, cls))  # only to fail now, not at the first call
    cls._dblock_body = body
    cls._dblock_replaced = {name: vars(cls).get(name) for name in ("run", "Request", *_AROUND)}
    cls.run = _LockedRun(cls)
    if not hasattr(cls, "lock_status"):
        cls.lock_status = lock_status
    cls.Request = request_class(_as_written(cls, "Request"))
    for name, around in _AROUND.items():
        setattr(cls, name, _wrapper(cls, name, around))


def _as_written(cls: type, name: str) -> Any:
    """The attribute that the class would have if no class had been wrapped."""
    found = (vars(base).get("_dblock_replaced", vars(base)).get(name) for base in cls.__mro__)
    return next(attribute for attribute in found if attribute is not None)


def _next_in_line(cls: Any, task: Any, name: str) -> Any:
    """Looked up at each call, so that later bases, and patches of them, take effect."""
    own = cls._dblock_replaced[name]
    if own is None:
        return getattr(super(cls, task), name)
    return own.__get__(task, type(task)) if hasattr(own, "__get__") else own


class _LockedRun:
    """Stands in for ``run``, and keeps its signature whether or not the task is bound."""

    def __init__(self, cls: object) -> None:
        self._cls = cls

    def __get__(self, task: Any, cls: type | None = None) -> Any:
        if task is None:
            return lambda task, *args, **kwargs: self.__get__(task)(*args, **kwargs)
        if task.__class__ is not self._cls:
            return _next_in_line(self._cls, task, "run")  # through super(), already locked
        if "_dblock_run" not in vars(task):
            body = task._dblock_body

            @functools.wraps(body)
            def run(*args: Any, **kwargs: Any) -> Any:
                return run_locked(task, spec_of(task), body, args, kwargs)

            run.__signature__ = inspect.signature(body)  # type: ignore[attr-defined]
            task._dblock_run = run
        return task._dblock_run


def _wrapper(cls: type, name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    """Only the wrapper of the task's own class acts, so it is outside every override."""

    def method(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = _next_in_line(cls, task, name)
        if type(task) is cls:
            return around(task, original, *args, **kwargs)
        return original(*args, **kwargs)

    method.__name__ = name
    return method


def _after_return(task: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        end_run(task, args[0] if args else kwargs.get("status"))


def _apply(task: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if isinstance(result, EagerResult):
        if isinstance(result.result, Skipped):
            result = EagerResult(result.id, result.result.args[0], states.REVOKED)
        result.deduplicated = False  # type: ignore[attr-defined]
    return result


def _apply_async(
    task: Any, original: Any, /, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
) -> Any:
    options.update(zip(("task_id", "producer", "link", "link_error", "shadow"), more, strict=False))
    if task.app.conf.task_always_eager:
        return original(args, kwargs, **options)
    return Send(task, original, args, kwargs, options).send()


def _async_result(task: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    result.__class__ = _result_class(result.__class__)
    return result


@functools.cache
def _result_class(base: Any) -> type:
    class AsyncResult(base):  # type: ignore[misc]
        deduplicated = False

        def forget(self) -> None:
            if compat.is_known_to_be_ready(self):
                forgotten.append(self.id)
            super().forget()

        def __reduce__(self) -> tuple[Any, ...]:
            return base, self.__reduce_args__()

    return AsyncResult


_AROUND: dict[str, Callable[..., Any]] = {
    "after_return": _after_return,
    "apply": _apply,
    "apply_async": _apply_async,
    "AsyncResult": _async_result,
}
compat.on_task_class(_on_task_class)
