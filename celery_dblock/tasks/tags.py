"""Renders a call's tags and limits, alike in every process and however the call was spelled."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from ..db.records import Lock
from ..errors import ConfigurationError
from ..locks.tags import Tag, as_list, locks_on
from ..values import valid_limit, valid_tag
from .arguments import digest_of
from .options import Options
from .settings import suggest
from .templates import ADDRESS, Template, unstable

_Parameter = inspect.Parameter
_Render = Callable[[inspect.BoundArguments], Any]


class Tagger:
    def __init__(self, options: Options, body: Callable[..., Any]) -> None:
        """``body`` takes just the task's arguments, with no ``self``."""
        self._options = options
        self._body = body
        self._signature = inspect.signature(body)
        self._limit = self._from_limit(options.limit)
        self._is_constant = not (options.tag or options.include_args or callable(options.limit))
        self._tags = (
            [self._from_tag(tag) for tag in as_list(options.tag)] if options.tag is not None else []
        )

    def __call__(
        self, task_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Lock, ...]:
        if self._is_constant:
            return locks_on(task_name, self._options.limit)
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        self._parse_models(call.arguments)
        tags = [tag for render in self._tags for tag in render(call)] or [task_name]
        locks = locks_on(tags[0] if len(tags) == 1 else tags, self._limit(call))
        if self._options.include_args:
            defaults = [parameter.default for parameter in self._signature.parameters.values()]
            digest = digest_of(call.arguments, defaults)
            return tuple(Lock.on(valid_tag(f"{x.tag}:{digest}"), x.limit, x.shared) for x in locks)
        return locks

    def _from_tag(self, tag: Any) -> Callable[[inspect.BoundArguments], Sequence[Any]]:
        if isinstance(tag, str):
            template = self._from_template(tag)
            return lambda call: [template(call)]
        if callable(tag):
            make = self._from_tag_callable(tag)
            return lambda call: [self._with_limit(each, call) for each in as_list(make(call))]
        text = (
            self._from_tag_callable(tag.tag) if callable(tag.tag) else self._from_template(tag.tag)
        )
        limit = self._from_limit(tag.limit)
        return lambda call: [Tag(valid_tag(text(call)), limit=limit(call), shared=tag.shared)]

    def _with_limit(self, tag: object, call: inspect.BoundArguments) -> object:
        if isinstance(tag, Tag) and callable(tag.limit):
            return replace(tag, limit=self._from_limit(tag.limit)(call))
        return tag

    def _from_limit(self, limit: int | Callable[..., int]) -> _Render:
        if not callable(limit):
            return lambda _call: limit
        compute = self._from_callable(limit, "limit")

        def render(call: inspect.BoundArguments) -> int:
            try:
                return valid_limit(compute(call))
            except (ConfigurationError, SoftTimeLimitExceeded):
                raise
            except Exception as error:
                raise ConfigurationError(f"the limit callable raised {error!r}") from error

        return render

    def _from_tag_callable(self, make: Callable[..., Any]) -> _Render:
        compute = self._from_callable(make, "tag")

        def render(call: inspect.BoundArguments) -> object:
            result = compute(call)
            for tag in as_list(result):
                text = tag.tag if isinstance(tag, Tag) else tag
                if isinstance(text, str) and (address := ADDRESS.search(text)):
                    given = (value for value in call.arguments.values() if isinstance(value, str))
                    if not any(address[0][-12:] in value for value in given):
                        raise unstable("the callable's result")
            return result

        return render

    def _from_template(self, text: str) -> _Render:
        template, known = Template(valid_tag(text)), list(self._signature.parameters)
        for field in template.fields:
            if field.parameter not in known:
                hint = suggest(field.parameter, known) if known else "it has none"
                raise ConfigurationError(
                    f"{{{field.name}}} in the tag {text!r} names no parameter of the task; {hint}"
                )
        return lambda call: template.render(call.arguments)

    def _from_callable(self, make: Callable[..., Any], what: str) -> _Render:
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
                f"the {what} callable takes {theirs}, but is given the task's {self._signature}"
            )

        def render(call: inspect.BoundArguments) -> object:
            if by_name:
                rest = call.arguments[spread[0]] if spread else {}
                extra = {n: v for n, v in rest.items() if takes_all or n in theirs.parameters}
                return make(**{name: call.arguments[name] for name in names}, **extra)
            return make(*call.args, **call.kwargs)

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
