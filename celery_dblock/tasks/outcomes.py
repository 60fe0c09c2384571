"""How a delivery ends without a result. The worker's main process acts on each."""

from typing import Any, NoReturn

from celery.exceptions import Ignore

from ..waiting.results import mark_unrun


class NotRun(Ignore):
    """Celery leaves the task's state alone, and ``autoretry_for`` lets it pass."""


class Skipped(NotRun):
    """It is ``REVOKED`` with the error that is its argument, and no other delivery follows."""


class Deferred(NotRun):
    """Its message is stored on the ``Terms`` that are its argument, or with None, requeued."""


def skip(task: Any, request: Any, error: Exception) -> NoReturn:
    if not request.is_eager or task.store_eager_result:
        mark_unrun(task.app, task, request, error)
    raise Skipped(error)
