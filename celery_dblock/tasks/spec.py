"""What a task class declared about its lock."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..db.records import Lock
from ..errors import ConfigurationError
from .options import NAMES, Options
from .tags import Tagger

PREFIX = "lock_"
DECLARATION = "_dblock_options"  # on a decorated function, and on the class made from it


class Spec:
    def __init__(self, options: Options, body: Callable[..., Any]) -> None:
        self.options = options
        self._tagger = Tagger(options, body)

    def locks(self, task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Lock, ...]:
        try:
            return self._tagger(task.name, args, kwargs)
        except ConfigurationError:
            with naming(task.name):  # only now, since this is on every task's path
                raise


def is_locked(task: object) -> bool:
    return getattr(task, DECLARATION, None) is not None


def spec_of(task: Any) -> Spec:
    """Made at first use, by when ``task_annotations`` have had their say."""
    if "_dblock_spec" not in vars(task):
        with naming(task.name):
            task._dblock_spec = Spec(options_of(type(task), task), task._dblock_body)
    spec: Spec = task._dblock_spec
    return spec


def options_of(cls: type, task: object = None) -> Options:
    """The decorator's options, over those that the class spells with the prefix."""
    source = cls if task is None else task
    given = {}
    for attribute in dir(source):
        name = attribute.removeprefix(PREFIX)
        if name == attribute:
            continue
        raw = inspect.getattr_static(source, attribute)
        if name in ("tag", "limit") and inspect.isfunction(raw) and not _is_method(raw):
            given[name] = raw
        elif name in NAMES and (task is not None or not hasattr(raw, "__get__")):
            given[name] = getattr(source, attribute)
        elif name not in NAMES and not hasattr(raw, "__get__"):  # helper methods are no options
            given[name] = raw
    declared = getattr(cls, DECLARATION)
    return Options.check(given | declared, "" if declared else PREFIX)


def _is_method(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters), None) == "self"


@contextmanager
def naming(task_name: str) -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f"{task_name}: {error}") from None
