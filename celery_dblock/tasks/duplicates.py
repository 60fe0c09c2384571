"""Two copies of one message. The second waits in case the first dies, but must not repeat or
undo its work. Only a result backend can tell it that the first has finished.
"""

import logging
from typing import Any

from celery import states

from ..db.records import Holders
from .delivery import Notes
from .endings import TurnedAway
from .succession import ran_to_its_end, stored_state

logger = logging.getLogger("celery_dblock")


class Twins:
    def __init__(self, task: Any, request: Any, notes: Notes) -> None:
        self._task = task
        self._request = request
        self._notes = notes
        self._met_own_id = False

    def notice(self, holders: Holders) -> None:
        """Unless it was redelivered, a copy with the holder's id is a retry or another send."""
        if self._request and any(row.task_id == self._request.id for row in holders):
            self._met_own_id = True
            self._notes.is_twin |= self._notes.redelivered

    def note_requeue(self) -> None:
        """A kill between a requeue and its acknowledgement leaves two copies of a waiter."""
        if not self._notes.waited_ms and not self._met_own_id:
            state = stored_state(self._task, self._request.id)
            self._notes.was_unfinished = state not in (*states.READY_STATES, None)

    def yield_if_done(self, *, or_redelivered: bool = False) -> None:
        notes, task_id = self._notes, self._request.id
        suspect = notes.is_twin or notes.was_unfinished or (or_redelivered and notes.redelivered)
        if suspect and ran_to_its_end(self._task, task_id):
            logger.info(
                "Task %s[%s] was delivered twice; its first copy has finished",
                *(self._task.name, task_id),
            )
            raise TurnedAway("its first copy has finished")
