"""A tag's ``str.format`` template, parsed once, that renders alike in every process."""

import re
from collections.abc import Mapping
from string import Formatter
from typing import Any

from ..errors import ConfigurationError
from .arguments import as_text

ADDRESS = re.compile(r"<[^\n]* at 0x[0-9a-fA-F]+")
_FIELD_ROOT = re.compile(r"[^.\[]*")
_FIELD_STEP = re.compile(r"\.([^.\[]+)|\[([^\]]+)\]")
_FORMATTER = Formatter()


class Field:
    def __init__(self, name: str, conversion: str | None) -> None:
        self.name = name
        self.parameter: str = _FIELD_ROOT.findall(name)[0]
        self._steps = [attribute or item for attribute, item in _FIELD_STEP.findall(name)]
        self._conversion = conversion

    def value(self, arguments: Mapping[str, Any]) -> object:
        """``{order.id}`` and ``{order[id]}`` both work, on a dict and on an object."""
        value = arguments[self.parameter]
        for step in self._steps:
            if isinstance(value, Mapping):
                value = value[step if step in value or not step.isdecimal() else int(step)]
            elif step.isdecimal():
                value = value[int(step)]
            else:
                value = getattr(value, step)
        if type(value) not in (str, int):
            if isinstance(value, list | tuple | set | frozenset | Mapping):
                value = as_text(value)
            elif ADDRESS.search(format(value)):
                raise unstable(f"{{{self.name}}}")
        if not self._conversion:
            return value
        converted = _FORMATTER.convert_field(value, self._conversion)
        if not isinstance(value, str) and ADDRESS.search(converted):
            raise unstable(f"a field with !{self._conversion}")
        return converted


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.fields: list[Field] = []
        try:
            self._numbered = self._number_fields(text)
        except ValueError as error:
            raise ConfigurationError(
                f"the tag {text!r} is not a template ({error}); double a brace to keep it"
            ) from None

    def render(self, arguments: Mapping[str, Any]) -> str:
        try:
            return self._numbered.format(*[field.value(arguments) for field in self.fields])
        except ConfigurationError:
            raise
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ConfigurationError(
                f"the tag {self._text!r} does not fit the arguments: {error!r}"
            ) from None

    def _number_fields(self, text: str) -> str:
        numbered = ""
        for literal, name, spec, conversion in _FORMATTER.parse(text):
            numbered += literal.replace("{", "{{").replace("}", "}}")
            if name is not None:
                numbered += f"{{{len(self.fields)}:"
                self.fields.append(Field(name, conversion))
                numbered += self._number_fields(spec or "") + "}"
        return numbered


def unstable(what: str) -> ConfigurationError:
    return ConfigurationError(
        f"{what} puts an object's address in the tag, which differs between processes; "
        f"use something that identifies the object, such as its id"
    )
