"""Checks of the values that users hand in."""

import math
from datetime import timedelta

from .errors import ConfigurationError

Duration = float | timedelta

DEFAULT_TTL = 60.0
DEFAULT_TABLE = "celery_dblock"
MAX_TAG_LENGTH = 4096
MAX_SECONDS = 10 * 365 * 86400
MAX_LIMIT = 10_000
MAX_TAGS = 100


def seconds(name: str, value: object, *, allow_zero: bool = False) -> float:
    number = math.nan
    if isinstance(value, timedelta):
        number = value.total_seconds()
    elif isinstance(value, int | float | str) and not isinstance(value, bool):
        try:
            number = float(value)
        except (ValueError, OverflowError):
            number = math.nan
    if 0 < number <= MAX_SECONDS or (allow_zero and number == 0):
        return number
    least = "zero or more" if allow_zero else "a positive number of"
    raise ConfigurationError(
        f"{name} must be {least} seconds, or a timedelta, up to ten years; got {value!r}"
    )


def valid_limit(value: object) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool) and 1 <= value <= MAX_LIMIT:
        return value
    raise ConfigurationError(f"limit must be a whole number from 1 to {MAX_LIMIT}; got {value!r}")


def valid_tag(tag: object) -> str:
    if not isinstance(tag, str):
        raise ConfigurationError(f"a tag must be text, not {type(tag).__name__}")
    if not tag:
        raise ConfigurationError("a tag must not be empty")
    if len(tag) > MAX_TAG_LENGTH:
        raise ConfigurationError(
            f"a tag may have up to {MAX_TAG_LENGTH} characters; "
            f"the one that starts {tag[:40]!r} has {len(tag)}"
        )
    return str.__str__(tag)  # plain text, even from an Enum or another subclass of str
