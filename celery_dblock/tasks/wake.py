"""The message by which a sender tells a worker of a waiter that it has stored."""

from collections.abc import Callable
from typing import Any

from celery import shared_task
from celery.utils.log import get_logger

from ..db.lanes import NewWaiter

NAME = "celery_dblock.wake"


def send(app: Any, waiter: NewWaiter) -> None:
    about = {"dblock_broker": waiter.broker, "dblock_tag": waiter.locks[0].digest}
    options = {"ignore_result": True, "add_to_parent": False, "retry": False}
    app.send_task(NAME, queue=waiter.queue, headers=about, **options)


def strategy(_task: Any, app: Any, consumer: Any, **_: Any) -> Callable[..., None]:
    """It is handled as it arrives, and needs no slot in the pool."""

    def handle(message: Any, _body: Any, ack: Any, *_: Any) -> None:
        message.decode()  # which refuses what the app does not accept
        if step := getattr(app, "dblock_step", None):
            broker, tag = (str(message.headers.get(f"dblock_{n}"))[:32] for n in ("broker", "tag"))
            step.wake(broker, tag)
        ack(get_logger(__name__), consumer.connection_errors)

    return handle


_OPTIONS: Any = {"Strategy": f"{__name__}:strategy"}


@shared_task(name=NAME, ignore_result=True, **_OPTIONS)
def _wake() -> None:
    """Its strategy does the work."""
