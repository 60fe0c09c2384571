"""The waiting line of ``on_conflict="queue"``.

Waiters sleep in the broker, and each keeps a row whose key is its ticket. A waiter sleeps for
most of the time that those ahead of it should take, so it looks only about log(n) times.
One that has reached the front marks its row, and is not passed from then on: so none starves.
Until it has, whoever finds the lock free may take it.
"""

import os
from collections.abc import MutableMapping

from kombu.utils.functional import LRUCache

from ..db import keys
from ..db.records import MICROSECONDS, Holders, LockRequest
from ..db.store import Store
from ..locks.acquirer import Acquirer
from .delivery import Notes

_BRIEF = 0.15  # a holder this young may well be about to end
LONGEST_STAY = 0.4  # in a worker slot, through a few such holders
_LONGEST_SLEEP_PER_TURN = 1.0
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
    def __init__(self, acquirer: Acquirer, claim: LockRequest, notes: Notes) -> None:
        self._acquirer = acquirer
        self._claim = claim
        self._notes = notes
        self._is_marked = False
        self._line = acquirer.manager.call(Store.line, self._key(notes.ticket or "~"), claim.key)
        self.holders = self._line.holders
        # Not a newcomer: it may be the first of a burst, and come back only behind all the rest.
        self._deserves_mark = bool(notes.ticket) and self._line.ahead < claim.limit
        self._free = claim.limit - len(self.holders)

    def is_next(self) -> bool:
        return self._is_at_front() or self._line.at_front < self._free

    def stays_for(self, holders: Holders) -> bool:
        """Whether to wait in the worker slot, as the front does for a lock that is soon free."""
        soon = any(max(row.age, row.cooldown_left) < _BRIEF for row in holders)
        stays = soon and self._is_at_front()
        # Now, not once it has been passed: the lock would stand idle while it crossed the broker.
        if stays and not self._is_marked:
            self._is_marked = True
            self._keep(LONGEST_STAY, _LEAST_GRACE)
        return stays

    def leave(self) -> None:
        if self._notes.ticket:
            key = self._key(self._notes.ticket)
            self._acquirer.manager.send(Store.end_reservation, key, self._claim.task_id)

    def wait(self, holders: Holders) -> float:
        """Join the line, or stay in it. Returns how long to sleep."""
        notes, now = self._notes, self._line.now
        sleep = self._sleep(holders)
        # A place lapses if its waiter does not come back; a backlog in the broker extends that.
        lateness = max(0, now - int(notes.due or now)) / MICROSECONDS
        if self._deserves_mark and not notes.left_marked:
            lateness = 0  # all wait for a marked place: only one that was passed asks for so long
        notes.due, notes.left_marked = str(now + round(sleep * MICROSECONDS)), self._deserves_mark
        self._keep(sleep, min(_LEAST_GRACE + 2 * lateness, _MOST_GRACE))
        return sleep

    def _is_at_front(self) -> bool:
        return self._line.ahead < max(self._free, 1)

    def _keep(self, seconds: float, grace: float) -> None:
        notes = self._notes
        notes.ticket = notes.ticket or f"{self._line.now:017}{os.urandom(4).hex()}"
        self._acquirer.acquire(
            self._acquirer.claim(
                self._key(notes.ticket),
                self._claim.tag,
                seconds + grace,
                renew=False,
                task_id=self._claim.task_id,
                task_name=self._claim.task_name,
                min_hold=seconds if self._deserves_mark else 0,
                displaces="anybody",
            )
        )

    def _sleep(self, holders: Holders) -> float:
        turns = self._line.ahead / self._claim.limit
        if turns < 1:
            soonest = min((row.cooldown_left or row.age / 4 for row in holders), default=0)
            return min(max(soonest, _SHORTEST_SLEEP), _LONGEST_SLEEP_PER_TURN)
        # From run times alone. The line's own speed would confirm any pace that it had slept by.
        age = max((row.age for row in holders), default=0)
        pace = _run_times.get(keys.family(self._claim.key)) or age
        pace = max(pace, self._claim.min_hold, _SHORTEST_PACE)
        expected = (turns - 0.3) * pace + max(0, age - pace) / 2
        # A long run says little of those behind it, and a sleeper cannot be woken.
        by_place = turns * max(_LONGEST_SLEEP_PER_TURN, self._claim.min_hold)
        # Sleeps grow by steps, so that a wrong guess costs no more than twice the wait so far.
        by_wait = 2 + 2 * self._notes.waited_ms / 1000
        return min(_SHARE_SLEPT * expected, by_place, by_wait, _LONGEST_SLEEP)

    def _key(self, ticket: str) -> str:
        return keys.make(self._claim.tag, keys.LINE, ticket)
