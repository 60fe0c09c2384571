"""The waiting line of ``on_conflict="queue"``.

Waiters sleep in the broker, and each keeps a row whose key is its ticket. A waiter sleeps for
most of the time that those ahead of it should take, so it looks only about log(n) times.
"""

import os
from collections.abc import MutableMapping

from kombu.utils.functional import LRUCache

from ..locks import keys
from ..locks.locker import Locker
from ..locks.records import MICROSECONDS, Claim, Holders
from ..locks.store import Store
from .delivery import Notes

# Waiters go in order while they keep the lock busy. Once it has been idle this long, whoever
# is there may take it, unless a waiter at the front has run out of patience: so none starves.
_IDLE = 0.03
_PATIENCE = 0.5
_LONGEST_SLEEP_AT_FRONT = 1.0
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.01, 60.0
_SHORTEST_PACE = 0.02  # about what a hand-over through the broker takes
_SHARE_SLEPT = 0.8
_LEAST_GRACE, _MOST_GRACE = 1.0, 30.0

_run_times: MutableMapping[str, float] = LRUCache(limit=1000)


def note_run_time(key: str, seconds: float) -> None:
    """Falls at once but rises slowly: to oversleep costs more than to look again."""
    key = keys.family(key)
    _run_times[key] = min(seconds, 0.8 * _run_times.get(key, seconds) + 0.2 * seconds)


class Place:
    def __init__(self, locker: Locker, claim: Claim, notes: Notes) -> None:
        self._locker = locker
        self._claim = claim
        self._notes = notes
        custody = locker._custody
        self._line = custody.ask(Store.line, self._key(notes.ticket or "~"))
        self._lately_held = custody.ask(Store.holders, claim.key, _IDLE) if self._line.ahead else []
        self.holders: Holders = [row for row in self._lately_held if row.taken]

    def is_next(self) -> bool:
        line, limit = self._line, self._claim.limit
        in_order = line.ahead < max(limit - len(self.holders), 1)
        return in_order or line.at_front < limit - len(self._lately_held)

    def leave(self) -> None:
        if self._notes.ticket:
            key = self._key(self._notes.ticket)
            self._locker._custody.tell(Store.end_reservation, key, self._claim.task_id)

    def wait(self, holders: Holders) -> float:
        """Join the line, or stay in it. Returns how long to sleep."""
        notes, now = self._notes, self._line.now
        notes.ticket = notes.ticket or f"{now:017}{os.urandom(4).hex()}"
        sleep = self._sleep(holders)
        # A place lapses if its waiter does not come back; a backlog in the broker extends that.
        lateness = max(0, now - int(notes.due or now)) / MICROSECONDS
        grace = min(_LEAST_GRACE + 2 * lateness, _MOST_GRACE)
        notes.due = str(now + round(sleep * MICROSECONDS))
        insists = self._line.ahead < self._claim.limit and notes.waited_ms > _PATIENCE * 1000
        self._locker._acquire(
            self._locker._claim(
                self._key(notes.ticket),
                self._claim.tag,
                sleep + grace,
                renew=False,
                task_id=self._claim.task_id,
                task_name=self._claim.task_name,
                min_hold=sleep if insists else 0,  # this marks the front
                displaces="anybody",
            )
        )
        return sleep

    def _sleep(self, holders: Holders) -> float:
        turns = self._line.ahead / self._claim.limit
        if turns < 1:
            soonest = min((row.cooldown_left or row.age / 4 for row in holders), default=0)
            return min(max(soonest, _SHORTEST_SLEEP), _LONGEST_SLEEP_AT_FRONT)
        # From run times alone. The line's own speed would confirm any pace that it had slept by.
        age = max((row.age for row in holders), default=0)
        pace = _run_times.get(keys.family(self._claim.key)) or age
        pace = max(pace, self._claim.min_hold, _SHORTEST_PACE)
        expected = (turns - 0.3) * pace + max(0, age - pace) / 2
        # Sleeps at most double, so that a wrong guess costs no more than the wait so far.
        return min(_SHARE_SLEPT * expected, 2 + self._notes.waited_ms / 1000, _LONGEST_SLEEP)

    def _key(self, ticket: str) -> str:
        return keys.make(self._claim.tag, keys.LINE, ticket)
