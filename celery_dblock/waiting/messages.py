"""A task's message, apart from any broker. Its body is kept as it came, and so stays signed."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from celery.utils.functional import maybe_list
from kombu import Message, compression, serialization
from kombu.utils import json

from ..db import keys
from . import headers
from .headers import Header

MAX_SIZE = 4 * 2**20  # escaped, it still fits the smallest default packet size, MariaDB's

# These describe one trip through a broker, which may take them amiss on another.
_TRIP_HEADER = re.compile(r"x-(first-|last-)?death|x-delivery-count|x-acquired-count|eta$")
_TRIP_PROPERTIES = {"delivery_tag", "body_encoding", "content_type", "content_encoding"}
_TRIP_PROPERTIES |= {"expiration", "user_id", "MessageDeduplicationId", "DelaySeconds"}


@dataclass(frozen=True, repr=False)
class Envelope:
    body: bytes  # not compressed, whatever the headers say
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    exchange: str
    routing_key: str

    @classmethod
    def of(cls, message: Any) -> "Envelope":
        body, route = message.body, message.delivery_info or {}
        return cls(
            body.encode(message.content_encoding) if isinstance(body, str) else bytes(body),
            message.content_type,
            message.content_encoding,
            {
                name: value
                for name, value in message.headers.items()
                if not _TRIP_HEADER.match(name)
            },
            {
                name: value
                for name, value in message.properties.items()
                if name not in _TRIP_PROPERTIES and isinstance(value, str | int | float)
            },
            route.get("exchange") or "",
            route.get("routing_key") or "",
        )

    @classmethod
    def unpack(cls, data: bytes) -> "Envelope":
        head, _, body = data.partition(b"\n")
        envelope = cls(body, **json.loads(head))
        if method := envelope.headers.get("compression"):
            with suppress(Exception):  # the body then fails to decode, as from a broker
                return replace(envelope, body=compression.decompress(body, method))
        return envelope

    def pack(self) -> bytes:
        """A line of JSON, then the body."""
        head = {name: value for name, value in vars(self).items() if name != "body"}
        return str(json.dumps(head)).encode() + b"\n" + self._compressed()

    def with_header(self, header: Header, **others: Any) -> "Envelope":
        return replace(self, headers={**self.headers, **others, headers.NAME: str(header)})

    def publish(self, producer: Any, **route: Any) -> None:
        producer.publish(
            self._compressed(),
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            headers=dict(self.headers),
            **{"exchange": self.exchange, "routing_key": self.routing_key, **route},
            **self.properties,
        )

    def _compressed(self) -> bytes:
        method = self.headers.get("compression")
        return compression.compress(self.body, method)[0] if method else self.body


class LocalMessage(Message):
    """An envelope as Celery's consumer takes it. It is decoded only under ``accept_content``."""

    def __init__(self, app: Any, envelope: Envelope) -> None:
        super().__init__(
            envelope.body,  # type: ignore[arg-type]
            content_type=envelope.content_type,
            content_encoding=envelope.content_encoding,
            properties=envelope.properties,
            delivery_info={"exchange": envelope.exchange, "routing_key": envelope.routing_key},
            accept=serialization.prepare_accept_content(app.conf.accept_content),
        )
        self.headers = envelope.headers  # only now, or kombu would decompress the body again


class Interceptor:
    """Stands in for a producer, and gives the task's message to ``keep`` in place of the broker."""

    def __init__(self, producer: Any, keep: Callable[[Envelope], None]) -> None:
        self._producer = producer
        self._keep: Callable[[Envelope], None] | None = keep

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        keep, self._keep = self._keep, None
        if not keep:
            return self._producer.publish(body, **options)  # the task-sent event
        message = Message(properties=options)
        message.content_type, message.content_encoding, message.body = serialization.dumps(
            body, options.pop("serializer")
        )
        message.headers = dict(options.pop("headers"))
        if method := options.pop("compression", None):
            message.headers["compression"] = compression.compress(b"", method)[1]
        exchange, routing_key = options.pop("exchange"), options.pop("routing_key")
        exchange = getattr(exchange, "name", exchange)
        message.delivery_info = {"exchange": exchange, "routing_key": routing_key}
        for name in ("retry", "timeout", "confirm_timeout", "mandatory", "immediate"):
            options.pop(name, None)
        return keep(Envelope.of(message))


def stamp_keys(stamps: Mapping[str, Any] | None) -> list[str]:
    return [
        keys.digest(name, value)
        for name, values in (stamps or {}).items()
        for value in maybe_list(values) or ()
    ]
