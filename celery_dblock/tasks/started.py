"""``track_started``: Celery would write STARTED at each look, even over a twin's result."""

import os
from typing import Any

from celery import states

from .delivery import ignores_result

_TRACKS_START = "_dblock_tracks_start"


def track_start_after_lock(task: Any) -> None:
    if task.track_started:
        vars(task).update({"track_started": False, _TRACKS_START: True})


def store_started(task: Any, request: Any) -> None:
    if _TRACKS_START in vars(task) and not request.is_eager and not ignores_result(task, request):
        where = {"pid": os.getpid(), "hostname": request.hostname}
        task.backend.store_result(request.id, where, states.STARTED, request=request)
