"""Publishes a message so that it comes back after a delay."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from kombu import Queue
from kombu.exceptions import ChannelError, OperationalError
from tenacity import before_sleep_log, retry, retry_if_exception_type, wait_exponential

logger = logging.getLogger("celery_dblock")

_SHORTEST_MS = 10
_UNUSED_QUEUE_LIFE_MS = 600_000


# The original may be acknowledged already, so to give up would be to lose the task.
@retry(
    retry=retry_if_exception_type((OperationalError, OSError)),
    wait=wait_exponential(0.1, max=5),
    before_sleep=before_sleep_log(logger, logging.WARNING),
)
def postpone(message: Any, route: Mapping[str, Any], delay: float) -> None:
    """``route`` is the delivery info of the message that this one stands in for."""
    app = message.type.app
    exchange, routing_key = route.get("exchange") or "", route.get("routing_key") or ""
    message.options.pop("redelivered", None)
    message.options["add_to_parent"] = False
    with app.producer_or_acquire() as producer:
        if producer.connection.transport.driver_type == "amqp":
            if len(queues := _consumed_from(app, exchange)) == 1:
                exchange, routing_key = "", queues[0].name  # the exchange may feed others too
            room = _waiting_room(exchange, routing_key, delay)
            try:
                message.apply_async(
                    producer=producer, queue=room, exchange="", routing_key=room.name
                )
                return
            except ChannelError as error:
                logger.warning("Waiting in the worker, since the broker refuses a queue: %s", error)
        message.apply_async(producer=producer, countdown=delay)


def is_broadcast(app: Any, route: Mapping[str, Any]) -> bool:
    """Such a message cannot be postponed: every worker would get it again, and again."""
    queues = _consumed_from(app, route.get("exchange"))
    return any(queue.exchange.type == "fanout" for queue in queues)


def _consumed_from(app: Any, exchange: str | None) -> list[Any]:
    queues = app.amqp.queues.consume_from.values() if exchange else ()
    return [queue for queue in queues if queue.exchange and queue.exchange.name == exchange]


def _waiting_room(exchange: str, routing_key: str, delay: float) -> Queue:
    """A queue that holds each message for about the delay, then sends it on its way.

    A countdown would wait in a worker. On RabbitMQ 4 and on quorum queues that uses up one of
    its prefetch slots, so a few waiters would hold up every other task.
    """
    half_octaves = int(2 * math.log2(max(delay * 1000 / _SHORTEST_MS, 1)))
    milliseconds = round(_SHORTEST_MS * 2 ** (half_octaves / 2))
    name = f"{routing_key}{'@' if exchange else ''}{exchange}.dblock-wait.{milliseconds}ms"
    return Queue(
        name,
        queue_arguments={
            "x-message-ttl": milliseconds,
            "x-expires": milliseconds + _UNUSED_QUEUE_LIFE_MS,
            "x-dead-letter-exchange": exchange,
            "x-dead-letter-routing-key": routing_key,
        },
    )
