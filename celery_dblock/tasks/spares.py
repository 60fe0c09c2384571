"""Keeps a waiter from being lost as a worker fetches it from Redis.

kombu pops a message, and only then records it as unacknowledged: a kill in between loses it.
So a waiter gets that record as it is queued, dated so far ahead that kombu never restores it.
A fetch overwrites the spare. One that is left over once its message has gone is dated today,
and kombu restores it like any other message of a dead worker.
"""

import json
import logging
from collections.abc import Callable, Mapping
from functools import cache, wraps
from time import monotonic, time
from typing import Any

from kombu.transport import virtual
from kombu.utils.json import dumps

from .delivery import NOTES_HEADER

logger = logging.getLogger("celery_dblock")

_FAR_AHEAD = 1e10  # a spare's date, less this, is when to look for its message
_CHECK_AFTER = 1 / 10  # of the visibility timeout
_MOST_CHECKED, _LONGEST_CHECK = 100, 0.05  # at a time, since each is a search of its queue


def keep_spares(app: Any) -> None:
    if app.connection_for_write().transport.driver_type == "redis":
        _extend_transport()


def watch_purges() -> None:
    """In every process, or a purged waiter would pass for a lost one."""
    _extend(virtual.Channel, "queue_purge", _purge)
    _extend(virtual.Channel, "queue_delete", _purge)


@cache
def _extend_transport() -> None:
    from kombu.transport import redis  # the package is optional, and slow to import

    _extend(redis.Channel, "_put", _put)
    _extend(redis.Channel, "_do_restore_message", _restore)
    _extend(redis.QoS, "restore_visible", _restore_overdue)


def _extend(cls: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(cls, name)

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(cls, name, method)


def _put(original: Any, channel: Any, queue: str, message: Any, **options: Any) -> Any:
    if not _needs_spare(channel, message):
        return original(channel, queue, message, **options)
    # One transaction: the spare of a push that failed would come back as a second copy.
    with channel.conn_or_acquire() as client, client.pipeline() as pipe:
        _add_spare(channel, pipe, queue, message)
        pipe.lpush(_list_of(channel, queue, message), dumps(message)).execute()


def _restore(
    original: Any, channel: Any, message: Any, exchange: str, key: str, pipe: Any, *rest: Any
) -> None:
    original(channel, message, exchange, key, pipe, *rest)
    if _needs_spare(channel, message):
        for queue in channel._lookup(exchange, key):
            _add_spare(channel, pipe, queue, message)


def _restore_overdue(original: Any, qos: Any, *args: Any, **kwargs: Any) -> Any:
    channel = qos.channel
    try:
        spares, stop_at = _Spares(channel), monotonic() + _LONGEST_CHECK
        for tag, queue, message in spares.due_by(time(), _MOST_CHECKED):
            spares.date(tag, _next_check(channel) if spares.is_queued(queue, message) else time())
            if monotonic() > stop_at:
                break
    except channel.ResponseError as error:
        logger.warning("Cannot look for waiters that a killed worker was fetching: %s", error)
    return original(qos, *args, **kwargs)


def _purge(original: Any, channel: Any, queue: str, *args: Any, **options: Any) -> Any:
    count = original(channel, queue, *args, **options)
    if getattr(channel, "ack_emulation", False) and queue not in channel.auto_delete_queues:
        spares = _Spares(channel)
        for tag, its_queue, message in spares.due_by(_FAR_AHEAD):
            if its_queue == queue and not spares.is_queued(queue, message):
                channel.qos._remove_from_indices(tag).execute()
    return count


def _needs_spare(channel: Any, message: Mapping[str, Any]) -> bool:
    return bool(channel.ack_emulation) and NOTES_HEADER in (message.get("headers") or ())


def _add_spare(channel: Any, pipe: Any, queue: str, message: Mapping[str, Any]) -> None:
    tag = message["properties"]["delivery_tag"]
    pipe.zadd(channel.unacked_index_key, {tag: _next_check(channel)})
    pipe.hset(channel.unacked_key, tag, dumps([message, "", queue]))


def _list_of(channel: Any, queue: str, message: Mapping[str, Any]) -> str:
    return str(channel._q_for_pri(queue, channel._get_message_priority(message, reverse=False)))


def _next_check(channel: Any) -> float:
    return _FAR_AHEAD + time() + float(channel.visibility_timeout) * _CHECK_AFTER


class _Spares:
    """Has a client of its own, since kombu's adds the key prefix to some commands only."""

    def __init__(self, channel: Any) -> None:
        from redis import Redis

        self._channel = channel
        self._client: Any = Redis(connection_pool=channel.pool)
        self._prefix = channel.global_keyprefix
        self._index = self._prefix + channel.unacked_index_key

    def due_by(self, moment: float, most: int = -1) -> list[tuple[bytes, str, Any]]:
        tags = self._client.zrangebyscore(self._index, _FAR_AHEAD, _FAR_AHEAD + moment, 0, most)
        records = self._client.hmget(self._prefix + self._channel.unacked_key, tags) if tags else ()
        # Without kombu's decoders, so that a message encodes to the very bytes in its queue.
        found: Any = (json.loads(record) if record else ({}, "", "") for record in records)
        return [(tag, queue, body) for tag, (body, _, queue) in zip(tags, found, strict=True)]

    def is_queued(self, queue: str, message: Any) -> bool:
        key = self._prefix + _list_of(self._channel, queue, message)
        return self._client.lpos(key, dumps(message), rank=-1) is not None

    def date(self, tag: bytes, moment: float) -> None:
        self._client.zadd(self._index, {tag: moment}, xx=True)
