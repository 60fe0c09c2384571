"""One spelling for arguments that reach a worker as equal."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from datetime import timedelta
from enum import Enum
from pathlib import PurePath
from typing import Any

from celery.app.task import Context
from kombu.utils.json import JSONEncoder

from ..db import keys
from ..errors import ConfigurationError


def digest_of(arguments: Mapping[str, Any], defaults: Collection[object]) -> str:
    return keys.digest(as_text(arguments, defaults))


def as_text(value: object, defaults: Collection[object] = ()) -> str:
    """A trip through JSON makes tuples lists and keys text, just as sending does."""

    def encode(item: Any) -> object:
        if hasattr(item, "model_dump"):
            # Defaults are left out: a factory's would differ from call to call.
            return item.model_dump(mode="json", exclude_unset=True, exclude_defaults=True)
        if isinstance(item, Context):  # an errback gets a request and an exception
            return item.id
        if isinstance(item, BaseException):
            return [type(item).__name__, str(item)]
        if isinstance(item, set | frozenset):
            return sorted(as_text(member) for member in item)
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, Enum):
            return item.value
        if isinstance(item, timedelta | PurePath):
            return str(item)
        try:
            return JSONEncoder().default(item)
        except TypeError:
            if any(item is default for default in defaults):
                return {"__type__": "default"}
            if dataclasses.is_dataclass(item):
                return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            raise

    try:
        sent = json.loads(json.dumps(value, default=encode), parse_float=_number)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigurationError(
            f"the arguments have no form that is alike in every process ({error}); "
            f"use a tag that names the ones that matter"
        ) from None
    return json.dumps(sent, sort_keys=True)


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
