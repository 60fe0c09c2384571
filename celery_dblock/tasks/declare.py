"""The two ways to declare a locked task."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar, overload

from celery import Task
from celery.local import Proxy

from ..errors import ConfigurationError
from ..locks.tags import Tag, as_list
from ..values import Duration
from .options import Limit, OnConflict, OnLost, Options, Scope, TagSource
from .run import is_under_lock
from .spec import DECLARATION, Spec, naming
from .status import LockStatus
from .wiring import require_plain_function

P = ParamSpec("P")
R = TypeVar("R")

_RIGHT_ORDER = "\n\n    @app.task\n    @single_instance(...)\n    def my_task(...): ..."


if TYPE_CHECKING:
    _Task = Task[Any, Any]
else:
    _Task = Task


class SingleInstanceTask(_Task):
    """A task base class that locks. It takes ``single_instance``'s options, prefixed ``lock_``."""

    _dblock_options: ClassVar[dict[str, Any]] = {}

    if TYPE_CHECKING:  # without values, so that a mix-in later in the bases can give them
        lock_tag: Any
        lock_include_args: bool
        lock_ttl: Duration | None
        lock_on_conflict: str
        lock_wait: Duration
        lock_on_lost: str
        lock_limit: Any
        lock_min_hold: Duration
        lock_unique: bool
        lock_ordered: bool
        lock_debounce: Duration
        lock_debounce_max: Duration
        lock_scope: str

        def lock_status(self, /, *args: Any, **kwargs: Any) -> LockStatus: ...


@overload
def single_instance(  # type: ignore[overload-overlap]
    function: Callable[P, R], /
) -> Callable[P, R]: ...


@overload
def single_instance(
    tag: TagSource = None,
    *,
    include_args: bool = False,
    ttl: Duration | None = None,
    on_conflict: OnConflict = "skip",
    wait: Duration = 0,
    on_lost: OnLost = "stop",
    limit: Limit = 1,
    min_hold: Duration = 0,
    unique: bool = False,
    ordered: bool = False,
    debounce: Duration = 0,
    debounce_max: Duration = 0,
    scope: Scope = "run",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def single_instance(*args: Any, **options: Any) -> Any:
    """Run the task only while it holds its tag's lock. Goes below ``@app.task``.

    :param tag: a ``str.format`` template over the task's parameters, or a callable given its
        arguments; or a ``Tag``, or a list of templates and Tags. By default, the task's name.
    :param include_args: add a digest of all arguments to the tag.
    :param ttl: how long the lock outlives a holder that vanished.
    :param on_conflict: what a copy does when the tag is held.
    :param wait: how long to block for the lock before ``on_conflict`` applies.
    :param on_lost: whether a task that loses its lease is stopped.
    :param limit: how many may hold the tag at once, or a callable that says so.
    :param min_hold: how long the tag stays taken at least, from its acquisition.
    :param unique: publish nothing while a run is queued or running.
    :param ordered: run a tag's tasks in the order in which they were sent.
    :param debounce: run once no trigger has come for this long.
    :param debounce_max: but no later than this after the first; by default, ten times as long.
    :param scope: with ``"chain"``, the tag passes to the task's retry or next link.
    """
    if len(args) + ("tag" in options) > 1:
        raise ConfigurationError("single_instance() takes one tag; give other options by name")
    if args and not options and (_is_task(args[0]) or callable(args[0])):
        return _mark(args[0], {}, bare=True)
    if args:
        options["tag"] = args[0]
    return functools.partial(_mark, given=options)


def _mark(function: Any, given: dict[str, Any], bare: bool = False) -> Any:
    """Only leaves the options on the function; the lock is wrapped into the task made from it."""
    if _is_task(function):
        raise ConfigurationError(
            f"@single_instance must go below the task decorator:{_RIGHT_ORDER}"
        )
    name = f"{function.__module__}.{getattr(function, '__qualname__', function)}"
    with naming(name):
        if inspect.isclass(function) and issubclass(function, Task):
            raise ConfigurationError("derive the class from SingleInstanceTask, or decorate run()")
        if hasattr(function, DECLARATION):
            raise ConfigurationError(
                "a task takes one lock; give it a list of tags, or use get_locker().hold()"
            )
        require_plain_function(function)
        _check_early(Options.check(given), function)

    given = dict(given)

    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        if is_under_lock(given):
            return function(*args, **kwargs)
        if bare and len(args) == 1 and (_is_task(args[0]) or inspect.isfunction(args[0])):
            return _mark(args[0], {"tag": function})  # it was @single_instance(a_callable)
        raise ConfigurationError(
            f"{name} would run without its lock. Call the task that is made from it, and give "
            f"any decorator between the two functools.wraps:{_RIGHT_ORDER}"
        )

    marked.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    setattr(marked, DECLARATION, given)
    return marked


def _check_early(options: Options, function: Callable[..., Any]) -> None:
    """Celery makes the class late, and until then it is unknown whether the task is bound."""
    try:
        Spec(options, function)
    except ConfigurationError:
        if _has_no_callable(options) or not inspect.signature(function).parameters:
            raise
        Spec(options, MethodType(function, object()))


def _has_no_callable(options: Options) -> bool:
    tags = as_list(options.tag)
    parts = [part for tag in tags if isinstance(tag, Tag) for part in (tag.tag, tag.limit)]
    return not any(map(callable, (options.limit, *tags, *parts)))


def _is_task(thing: object) -> bool:
    return issubclass(type(thing), Proxy | Task)  # isinstance() would finalize a proxy's app
