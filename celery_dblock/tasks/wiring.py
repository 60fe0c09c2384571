"""Weaves the lock into a task class as the class is made.

The lock wraps ``run`` itself: a base class can override ``__call__`` without calling ``super()``,
as Flask's does, and ``autoretry_for`` sees only what ``run`` raises.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from celery import Task, states
from celery.result import EagerResult

from ..locks.errors import ConfigurationError, LockHeld
from . import unique
from .delivery import Skipped, TurnedAway
from .request import request_class
from .run import end_run, run_locked
from .spec import DECLARATION, Spec, is_locked, naming, options_of, spec_of
from .succession import FORGOTTEN_HEADER, forgotten, remembering_forgets


def watch_task_classes() -> None:
    """A decorator below ``@app.task`` sees only a function, and Celery has no hook for the rest."""
    base: Any = Task
    earlier = vars(base).get("__init_subclass__")

    def init_subclass(cls: Any, /, **kwargs: Any) -> None:
        inherited = earlier.__get__(None, cls) if earlier else super(base, cls).__init_subclass__
        inherited(**kwargs)
        with naming(getattr(cls, "name", None) or cls.__qualname__):
            _weave(cls)

    base.__init_subclass__ = classmethod(init_subclass)


def require_plain_function(body: Callable[..., Any]) -> None:
    tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(body) for test in tests):
        raise ConfigurationError(
            "the body of an async or generator function would run after the release; "
            "run it to its end inside a plain function"
        )


def _weave(cls: Any) -> None:
    body = inspect.getattr_static(cls, "run")
    body = body.original if isinstance(body, _LockedRun) else body
    function = inspect.unwrap(getattr(body, "__func__", body), stop=is_locked)
    if is_locked(function):
        setattr(cls, DECLARATION, getattr(function, DECLARATION))
    if not is_locked(cls):
        if {"lock_tag", "lock_on_conflict"} & vars(cls).keys() and vars(cls).get("_decorated"):
            raise ConfigurationError("lock options do nothing without base=SingleInstanceTask")
        return
    options = options_of(cls)
    cls._dblock_body = body
    if body is not Task.run:
        require_plain_function(getattr(body, "__func__", body))
        Spec(options, body.__get__(cls, cls))  # only to fail now, not at the first call
        cls.run = _LockedRun(cls, body)
    cls.Request = request_class(cls.Request)
    for name, around in _AROUND.items():
        _wrap(cls, name, around)


class _LockedRun:
    """Stands in for ``run``, and keeps its signature whether or not the task is bound."""

    def __init__(self, cls: object, original: Any) -> None:
        self.original = original
        self._cls = cls

    def __get__(self, task: Any, cls: type | None = None) -> Any:
        if task is None:
            return lambda task, *args, **kwargs: self.__get__(task)(*args, **kwargs)
        body = self.original.__get__(task, type(task))
        if task.__class__ is not self._cls:
            return body  # reached through super(), under the subclass's lock
        if "_dblock_run" not in vars(task):

            @functools.wraps(body)
            def run(*args: Any, **kwargs: Any) -> Any:
                try:
                    return run_locked(task, spec_of(task), body, args, kwargs)
                except TurnedAway as ending:
                    # Celery formats the traceback twice, which would be most of a skip's cost.
                    ending.__traceback__ = ending.__context__ = None
                    raise

            run.__signature__ = inspect.signature(body)  # type: ignore[attr-defined]
            task._dblock_run = run
        return task._dblock_run


def _wrap(cls: type, name: str, around: Callable[..., Any]) -> None:
    """Only the wrapper of the task's own class acts, so it is outside every override."""
    inner = inspect.getattr_static(cls, name)
    inner = getattr(inner, "_dblock_inner", inner)

    @functools.wraps(inner, updated=())
    def method(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = inner.__get__(task, type(task)) if hasattr(inner, "__get__") else inner
        if type(task) is cls:
            return around(task, original, *args, **kwargs)
        return original(*args, **kwargs)

    method._dblock_inner = inner  # type: ignore[attr-defined]
    setattr(cls, name, method)


def _after_return(task: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        end_run(task)


def _apply(task: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if isinstance(result, EagerResult) and isinstance(result.result, Skipped):
        return EagerResult(result.id, LockHeld(*result.result.args), states.REVOKED)
    return result


def _apply_async(
    task: Any, original: Any, /, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
) -> Any:
    options.update(zip(("task_id", "producer", "link", "link_error", "shadow"), more, strict=False))
    if forgotten:
        options["headers"] = {**(options.get("headers") or {}), FORGOTTEN_HEADER: list(forgotten)}
    spec = spec_of(task)
    if not spec.options.unique or task.app.conf.task_always_eager:
        return original(args, kwargs, **options)
    tag = spec.tag(task, args or (), kwargs or {})
    return unique.send(task, tag, options, functools.partial(original, args, kwargs))


def _async_result(task: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    result.__class__ = remembering_forgets(result.__class__)
    return result


_AROUND: dict[str, Callable[..., Any]] = {
    "after_return": _after_return,
    "apply": _apply,
    "apply_async": _apply_async,
    "AsyncResult": _async_result,
}
