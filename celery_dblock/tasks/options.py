"""A task's lock options, checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from ..errors import ConfigurationError
from ..values import seconds, valid_limit
from .settings import suggest, truth

OnConflict = Literal["skip", "raise", "queue", "coalesce"]
OnLost = Literal["stop", "continue"]
TagSource = str | Callable[..., str] | None


@dataclass(frozen=True)
class Options:
    tag: TagSource = None
    include_args: bool = False
    ttl: float | None = None
    on_conflict: OnConflict = "skip"
    wait: float = 0
    on_lost: OnLost = "stop"
    limit: int = 1
    min_hold: float = 0
    unique: bool = False

    @property
    def runs_later(self) -> bool:
        return self.on_conflict in ("queue", "coalesce")

    @property
    def may_wait(self) -> bool:
        return bool(self.wait) or self.runs_later

    @classmethod
    def check(cls, given: Mapping[str, Any], prefix: str = "") -> "Options":
        """``prefix`` is how the user spells the names."""
        for name in given:
            if name not in NAMES:
                hint = suggest(prefix + _ELSEWHERE.get(name, name), [prefix + n for n in NAMES])
                raise ConfigurationError(f"{prefix}{name} is not an option; {hint}")
        options = cls(**{name: _CHECKS[name](prefix + name, v) for name, v in given.items()})
        if options.unique and options.limit > 1:
            raise ConfigurationError(
                "unique allows one run at a time, so a limit above 1 is never reached; drop one"
            )
        if options.unique and options.on_conflict == "coalesce":
            raise ConfigurationError(
                "unique drops the triggers that 'coalesce' promises to follow with a run; drop one"
            )
        return options


def _tag(name: str, value: object) -> object:
    if value is None or isinstance(value, str) or callable(value):
        return value
    raise ConfigurationError(f"{name} must be a template or a callable; got {value!r}")


def _one_of(choices: tuple[str, ...]) -> Callable[[str, object], object]:
    def check(name: str, value: object) -> object:
        if value not in choices:
            raise ConfigurationError(f"{name} cannot be {value!r}; {suggest(value, choices)}")
        return value

    return check


NAMES = [field.name for field in fields(Options)]
_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "tag": _tag,
    "include_args": truth,
    "ttl": lambda name, value: None if value is None else seconds(name, value),
    "on_conflict": _one_of(get_args(OnConflict)),
    "wait": lambda name, value: seconds(name, value, allow_zero=True),
    "on_lost": _one_of(get_args(OnLost)),
    "limit": lambda _, value: valid_limit(value),
    "min_hold": lambda name, value: seconds(name, value, allow_zero=True),
    "unique": truth,
}
# What other lock plugins call these options.
_ELSEWHERE = {
    **dict.fromkeys(("timeout", "lock_timeout", "expiry", "lock_expiry"), "ttl"),
    **dict.fromkeys(("key", "keys", "unique_on"), "tag"),
    **dict.fromkeys(("graceful", "raise_on_duplicate"), "on_conflict"),
}
