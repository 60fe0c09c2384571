"""What differs between brokers: their identity, priorities, redeliveries and delays."""

import logging
import math
import re
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from kombu import Connection, Queue
from kombu.exceptions import ChannelError

from ..compat import queue_of_consumer_tag
from ..db import keys
from ..errors import ConfigurationError
from .messages import Envelope

logger = logging.getLogger("celery_dblock")

_LOWEST = 255
_THIS_HOST = ("localhost", "::1", "")
_UNUSED_QUEUE_LIFE_MS = 3_600_000
# Seconds after which a broker delivers an unacknowledged message again: kombu's default for
# Redis, and Amazon's for a queue that kombu did not create.
_VISIBILITY = {"redis": 3600, "sqs": 30}


class Arrival(NamedTuple):
    """How a message came to this worker."""

    queue: str
    is_broadcast: bool
    is_redelivered: bool | None  # None if the transport does not say
    message_id: str  # the same in each delivery, if the broker gives one


class Broker:
    def __init__(self, app: Any) -> None:
        self._app = app
        connection = app.connection_for_read()
        self._options = connection.transport_options
        self.kind: str = connection.transport.driver_type
        self.name = keys.digest(app.conf.get("dblock_broker_name") or self._address(connection))
        self.keeps_dead_letters = self.kind in ("amqp", "sqs")
        usual = _VISIBILITY.get(self.kind, 0)
        self.visibility_timeout = float(self._options.get("visibility_timeout") or usual)

    def arrival(self, message: Any, task_consumer: Any) -> Arrival:
        route = message.delivery_info or {}
        queue = self._queue_of(route, task_consumer)
        known = self._app.amqp.queues.get(queue) if route.get("exchange") else None
        is_broadcast = bool(known and known.exchange and known.exchange.type == "fanout")
        if sqs := route.get("sqs_message"):
            count = (sqs.get("Attributes") or {}).get("ApproximateReceiveCount")
            is_redelivered = None if count is None else int(count) > 1  # older kombu has no count
            return Arrival(queue, is_broadcast, is_redelivered, sqs.get("MessageId") or "")
        message_id = "" if self.kind == "amqp" else str(message.delivery_tag)
        return Arrival(queue, is_broadcast, bool(route.get("redelivered")), message_id)

    def destination(self, envelope: Envelope) -> str:
        """The one queue that the app's bindings give a message that is yet to be sent."""
        if not envelope.exchange:
            return envelope.routing_key
        names = {
            queue.name
            for queue in self._app.amqp.queues.values()
            for binding in (queue, *queue.bindings)
            if _is_bound(binding, envelope)
        }
        if len(names) != 1:
            raise ConfigurationError(
                f"a task that its sender stores needs one queue, but task_queues binds "
                f"{len(names)} to {envelope.routing_key!r} on the exchange {envelope.exchange!r}"
            )
        return str(names.pop())

    def rank(self, queue_name: str, priority: object) -> int:
        """The order in which this broker would deliver such messages, from 0."""
        level = priority if isinstance(priority, int) else 0
        if self.kind == "redis":
            steps = self._options.get("priority_steps") or (0, 3, 6, 9)
            return int(max((step for step in steps if step <= min(level, 9)), default=0))
        if self.kind != "amqp":
            return 0
        queue = self._app.amqp.queues.get(queue_name)
        arguments = (queue and queue.queue_arguments) or {}
        if arguments.get("x-queue-type") == "quorum":
            return _LOWEST - (level > 4)
        highest = arguments.get("x-max-priority") or (queue and queue.max_priority) or 0
        return _LOWEST - max(0, min(level, int(highest), _LOWEST))

    def publish(self, envelope: Envelope, queue: str) -> None:
        with self._connect() as connection:
            envelope.publish(connection.Producer(), exchange="", routing_key=queue)

    def publish_later(self, envelope: Envelope, queue: str, delay: float) -> bool:
        """False, with nothing published, if the broker cannot hold it back for the delay.

        On RabbitMQ, a message that waited in a worker would use up one of its prefetch slots.
        """
        if self.kind != "amqp":
            return False
        milliseconds = round(1000 * 2 ** round(math.log2(delay)))
        arguments = {
            "x-message-ttl": milliseconds,
            "x-expires": _UNUSED_QUEUE_LIFE_MS,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": queue,
            # Any other kind of dead-lettering can lose messages.
            "x-queue-type": "quorum",
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
        held = Queue(f"{queue}.dblock-delay.{milliseconds}ms", queue_arguments=arguments)
        try:
            with self._connect() as connection:
                route = {"exchange": "", "routing_key": held.name, "declare": [held]}
                envelope.publish(connection.Producer(), **route)
        except ChannelError as error:
            logger.warning("Waiting in the worker, since the broker refuses a queue: %s", error)
            return False
        return True

    def _connect(self) -> Any:
        return self._app.connection_for_write(transport_options={"confirm_publish": True})

    def _queue_of(self, route: Mapping[str, Any], task_consumer: Any) -> str:
        exchange, routing_key = route.get("exchange"), route.get("routing_key") or ""
        if not exchange:
            return routing_key
        if name := queue_of_consumer_tag(task_consumer, route.get("consumer_tag", "")):
            return name
        fed = [q for q in task_consumer.queues if q.exchange and q.exchange.name == exchange]
        best = min(fed or task_consumer.queues, key=lambda queue: queue.routing_key != routing_key)
        return str(best.name)

    def _address(self, connection: Any) -> object:
        """Developers who share a database may each have a broker on their own localhost."""
        places = set()
        for each in [Connection(url) for url in connection.alt] or [connection]:
            info = each.info()
            host = info["hostname"] or ""
            is_local = self.kind != "sqs" and (host in _THIS_HOST or host.startswith("127."))
            places.add(f"{socket.gethostname() if is_local else host}:{info['port']}")
        path = (connection.virtual_host or "").strip("/") or "0"
        parts = ("global_keyprefix", "queue_name_prefix", "region", "master_name")
        return self.kind, sorted(places), path, [self._options.get(part) for part in parts]


def _is_bound(binding: Any, envelope: Envelope) -> bool:
    exchange = binding.exchange
    if not exchange or exchange.name != envelope.exchange:
        return False
    if exchange.type != "topic":
        return bool(exchange.type == "direct" and binding.routing_key == envelope.routing_key)
    wildcards = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
    words = (wildcards.get(word, re.escape(f".{word}")) for word in binding.routing_key.split("."))
    return bool(re.fullmatch("".join(words), f".{envelope.routing_key}"))
