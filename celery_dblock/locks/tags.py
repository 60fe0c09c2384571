"""The tags that a caller asks for, checked."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..db.records import Lock
from ..errors import ConfigurationError
from ..values import MAX_TAGS, valid_limit, valid_tag


@dataclass(frozen=True)
class Tag:
    """A tag with a limit of its own, or one that any number of ``shared`` holders hold together."""

    tag: str | Callable[..., str]
    _: KW_ONLY
    limit: int | Callable[..., int] = 1
    shared: bool = False

    def __post_init__(self) -> None:
        if not callable(self.tag):
            valid_tag(self.tag)
        if not callable(self.limit):
            object.__setattr__(self, "limit", valid_limit(self.limit))
        if not isinstance(self.shared, bool):
            raise ConfigurationError(f"shared must be True or False; got {self.shared!r}")
        if self.shared and self.limit != 1:
            raise ConfigurationError("a shared tag has any number of holders, so it takes no limit")


Tags = str | Tag | Sequence[str | Tag]


def as_list(tags: object) -> Sequence[Any]:
    if not isinstance(tags, list | tuple):
        return [tags]
    if not tags:
        raise ConfigurationError("a list of tags must not be empty")
    if len(tags) > MAX_TAGS and len(set(map(repr, tags))) > MAX_TAGS:
        raise ConfigurationError(f"one lock may have up to {MAX_TAGS} tags; got {len(tags)}")
    return tags


def locks_on(tags: object, limit: object = 1) -> tuple[Lock, ...]:
    """``limit`` is for the tags that are plain text. A tag named twice counts at its strictest."""
    limit = valid_limit(limit)
    if type(tags) is str:
        return (Lock.on(valid_tag(tags), limit),)
    locks: dict[str, Lock] = {}
    for tag in as_list(tags):
        if isinstance(tag, Tag):
            lock = Lock.on(valid_tag(tag.tag), valid_limit(tag.limit), tag.shared)
        else:
            lock = Lock.on(valid_tag(tag), limit)
        locks[lock.key] = min(locks.get(lock.key, lock), lock, key=lambda x: (x.shared, x.limit))
    return tuple(locks.values())
