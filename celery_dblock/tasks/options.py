"""A task's lock options, checked."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

from ..errors import ConfigurationError
from ..locks.tags import Tag, Tags, as_list
from ..values import seconds, valid_limit
from .settings import suggest, truth

OnConflict = Literal["skip", "raise", "queue", "coalesce", "replace"]
OnLost = Literal["stop", "continue"]
Scope = Literal["run", "chain"]
TagSource = Tags | Callable[..., Tags] | None
Limit = int | Callable[..., int]

_DEBOUNCE_MAX = 10  # times debounce


@dataclass(frozen=True)
class Options:
    tag: TagSource = None
    include_args: bool = False
    ttl: float | None = None
    on_conflict: OnConflict = "skip"
    wait: float = 0
    on_lost: OnLost = "stop"
    limit: Limit = 1
    min_hold: float = 0
    unique: bool = False
    ordered: bool = False
    debounce: float = 0
    debounce_max: float = 0
    scope: Scope = "run"

    @property
    def runs_later(self) -> bool:
        return self.on_conflict not in ("skip", "raise")

    @property
    def folds(self) -> bool:
        """Whether a newer trigger stands in for an older one."""
        return self.on_conflict in ("coalesce", "replace")

    @property
    def waiting_policy(self) -> str:
        return "ordered" if self.ordered else self.on_conflict if self.folds else "queue"

    @classmethod
    def check(cls, given: Mapping[str, Any], prefix: str = "") -> "Options":
        """``prefix`` is how the user spells the names."""
        for name in given:
            if name not in NAMES:
                hint = suggest(prefix + _ELSEWHERE.get(name, name), [prefix + n for n in NAMES])
                raise ConfigurationError(f"{prefix}{name} is not an option; {hint}")
        options = cls(**{name: _CHECKS[name](prefix + name, v) for name, v in given.items()})
        for name, policy in (("ordered", "queue"), ("debounce", "coalesce")):
            if getattr(options, name):
                if given.get("on_conflict", policy) != policy:
                    raise ConfigurationError(f"{name} implies on_conflict={policy!r}; drop one")
                options = replace(options, on_conflict=policy)  # type: ignore[arg-type]
        for contradiction in options._contradictions():
            raise ConfigurationError(f"{contradiction}; drop one")
        return replace(
            options, debounce_max=options.debounce_max or _DEBOUNCE_MAX * options.debounce
        )

    def _contradictions(self) -> Iterator[str]:
        tags = [t if isinstance(t, Tag) else Tag("-", limit=self.limit) for t in as_list(self.tag)]
        replaces = self.on_conflict == "replace"
        if not any(tag.limit == 1 and not tag.shared for tag in tags):
            for name in ("unique", "ordered"):
                if getattr(self, name):
                    yield f"{name} allows one run at a time, so a limit or a share is never reached"
            if replaces:
                yield "'replace' needs a tag with one holder, not a limit or a share"
        if self.limit != 1 and all(isinstance(tag, Tag) for tag in as_list(self.tag)):
            yield "limit applies to plain tags, and each Tag has a limit of its own"
        if self.min_hold and any(tag.shared for tag in tags):
            yield "a shared tag has no cooldown, so it takes no min_hold"
        if self.ordered and self.debounce:
            yield "ordered runs every send, and debounce only the last"
        if self.wait and (self.ordered or self.debounce or replaces):
            yield "wait blocks a worker slot where ordered, debounce and 'replace' need a waiter"
        if self.debounce_max and not 0 < self.debounce <= self.debounce_max:
            yield "debounce_max needs a debounce that is no longer than itself"
        if replaces and self.unique:
            yield "unique drops the send that 'replace' would run"
        if replaces and self.on_lost == "continue":
            yield "'replace' stops a task, which on_lost='continue' forbids"


def _tag(name: str, value: object) -> object:
    if value is None or callable(value) or all(isinstance(t, str | Tag) for t in as_list(value)):
        return value
    raise ConfigurationError(
        f"{name} must be a template or a callable, a Tag, or a list of templates and Tags; "
        f"got {value!r}"
    )


def _one_of(choices: tuple[str, ...]) -> Callable[[str, object], object]:
    def check(name: str, value: object) -> object:
        if value not in choices:
            raise ConfigurationError(f"{name} cannot be {value!r}; {suggest(value, choices)}")
        return value

    return check


def _period(name: str, value: object) -> float:
    return seconds(name, value, allow_zero=True)


NAMES = [field.name for field in fields(Options)]
_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "tag": _tag,
    "ttl": lambda name, value: None if value is None else seconds(name, value),
    "on_conflict": _one_of(get_args(OnConflict)),
    "on_lost": _one_of(get_args(OnLost)),
    "scope": _one_of(get_args(Scope)),
    "limit": lambda _, value: value if callable(value) else valid_limit(value),
    **dict.fromkeys(("include_args", "unique", "ordered"), truth),
    **dict.fromkeys(("wait", "min_hold"), _period),
    **dict.fromkeys(("debounce", "debounce_max"), lambda name, value: _period(name, value or 0)),
}
# What other lock plugins call these options.
_ELSEWHERE = {
    **dict.fromkeys(("timeout", "lock_timeout", "expiry", "lock_expiry"), "ttl"),
    **dict.fromkeys(("key", "keys", "unique_on"), "tag"),
    **dict.fromkeys(("graceful", "raise_on_duplicate"), "on_conflict"),
}
