"""Renders a call's tag, alike in every process and however the call was spelled."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..errors import ConfigurationError
from ..values import valid_tag
from .arguments import digest_of
from .options import Options
from .settings import suggest
from .templates import ADDRESS, Template, unstable

_Parameter = inspect.Parameter


class Tagger:
    def __init__(self, options: Options, body: Callable[..., Any]) -> None:
        """``body`` takes just the task's arguments, with no ``self``."""
        self._options = options
        self._body = body
        self._signature = inspect.signature(body)
        self._render: Callable[[inspect.BoundArguments], object] | None = None
        if isinstance(options.tag, str):
            self._render = self._from_template(options.tag)
        elif options.tag:
            self._render = self._from_callable(options.tag)

    def __call__(self, task_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        if not self._render and not self._options.include_args:
            return task_name
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        self._parse_models(call.arguments)
        tag = valid_tag(self._render(call)) if self._render else task_name
        if self._options.include_args:
            defaults = [parameter.default for parameter in self._signature.parameters.values()]
            tag = valid_tag(f"{tag}:{digest_of(call.arguments, defaults)}")
        return tag

    def _from_template(self, text: str) -> Callable[[inspect.BoundArguments], str]:
        template, known = Template(valid_tag(text)), list(self._signature.parameters)
        for field in template.fields:
            if field.parameter not in known:
                hint = suggest(field.parameter, known) if known else "it has none"
                raise ConfigurationError(
                    f"{{{field.name}}} in the tag {text!r} names no parameter of the task; {hint}"
                )
        return lambda call: template.render(call.arguments)

    def _from_callable(
        self, make: Callable[..., str]
    ) -> Callable[[inspect.BoundArguments], object]:
        """Arguments go by name if the callable uses the task's names, else as the task has them."""
        theirs, ours = _signature_of(make), self._signature.parameters
        kinds = {parameter.kind for parameter in theirs.parameters.values()}
        takes_all = _Parameter.VAR_KEYWORD in kinds
        spread = [n for n, p in ours.items() if p.kind is _Parameter.VAR_KEYWORD]
        names = [n for n in ours if n not in spread and (takes_all or n in theirs.parameters)]
        by_name = _Parameter.VAR_POSITIONAL not in kinds and _accepts(theirs, 0, names)
        # With no name in common, optional parameters would silently keep their defaults.
        by_name = by_name and bool(names or takes_all or not theirs.parameters)
        positional = sum(p.kind <= _Parameter.POSITIONAL_OR_KEYWORD for p in ours.values())
        keywords = [n for n, p in ours.items() if p.kind is _Parameter.KEYWORD_ONLY]
        open_ended = any(p.kind is _Parameter.VAR_POSITIONAL for p in ours.values()) or spread
        if not (by_name or open_ended or _accepts(theirs, positional, keywords)):
            raise ConfigurationError(
                f"the tag callable takes {theirs}, but is given the task's {self._signature}"
            )

        def render(call: inspect.BoundArguments) -> object:
            if by_name:
                rest = call.arguments[spread[0]] if spread else {}
                extra = {n: v for n, v in rest.items() if takes_all or n in theirs.parameters}
                tag = make(**{name: call.arguments[name] for name in names}, **extra)
            else:
                tag = make(*call.args, **call.kwargs)
            if isinstance(tag, str) and (address := ADDRESS.search(tag)):
                texts = (value for value in call.arguments.values() if isinstance(value, str))
                if not any(address[0][-12:] in text for text in texts):
                    raise unstable("the callable's result")
            return tag

        return render

    @cached_property
    def _models(self) -> dict[str, Any]:
        try:
            hints = typing.get_type_hints(self._body)
        except (NameError, TypeError):
            hints = {name: p.annotation for name, p in self._signature.parameters.items()}
        return {
            name: option
            for name, hint in hints.items()
            for option in (hint, *typing.get_args(hint))
            if hasattr(option, "model_validate") and (option is hint or _is_optional(hint))
        }

    def _parse_models(self, arguments: dict[str, Any]) -> None:
        """A pydantic argument is a dict on the wire; the tag sees the model, as the body does."""
        for name, model in self._models.items():
            if isinstance(arguments.get(name), dict):
                with suppress(ValueError):
                    arguments[name] = model.model_validate(arguments[name])


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # some built-ins, such as str, have none
        return inspect.signature(lambda *args, **kwargs: None)


def _accepts(signature: inspect.Signature, positional: int, keywords: list[str]) -> bool:
    try:
        signature.bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _is_optional(hint: object) -> bool:
    return type(None) in typing.get_args(hint) and len(typing.get_args(hint)) == 2
