"""The waiting line of ``on_conflict="queue"``.

Waiters sleep in the broker, and each keeps a row whose key is its ticket. A waiter sleeps for
most of the time that those ahead of it should take, so it looks only about log(n) times.
"""

import os

from ..locks import keys
from ..locks.locker import Locker
from ..locks.records import MICROSECONDS, Claim, Holders
from ..locks.store import Store
from .delivery import Notes

# Only a waiter that is due within this time is waited for, so one that oversleeps cannot idle
# the lock. It keeps its ticket. The first in line never sleeps longer, so nobody passes it.
_HORIZON = 1.0
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.01, 60.0
_SHARE_SLEPT = 0.7
_LEAST_GRACE, _MOST_GRACE = 1.0, 30.0


class Place:
    def __init__(self, locker: Locker, claim: Claim, notes: Notes) -> None:
        self._locker = locker
        self._claim = claim
        self._notes = notes
        custody = locker._custody
        self._line = custody.ask(Store.line, self._key(notes.ticket or "~"), _HORIZON)
        self.holders: Holders = custody.ask(Store.holders, claim.key) if self._line.ahead else []

    def is_next(self) -> bool:
        ahead = self._line.ahead_and_due
        return not ahead or ahead < self._claim.limit - len(self.holders)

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
        self._locker._acquire(
            self._locker._claim(
                self._key(notes.ticket),
                self._claim.tag,
                sleep + grace,
                renew=False,
                task_id=self._claim.task_id,
                task_name=self._claim.task_name,
                min_hold=sleep,
                displaces="anybody",
            )
        )
        return sleep

    def _sleep(self, holders: Holders) -> float:
        # A holder's age is the least that a run takes, whatever the broker's backlog.
        seen = max((row.age + row.cooldown_left for row in holders), default=0)
        pace = max(seen, 0.9 * self._notes.pace_ms / 1000, _SHORTEST_SLEEP)
        self._notes.pace_ms = round(pace * 1000)
        turns = self._line.ahead / self._claim.limit
        if turns < 1:
            soonest = min((row.cooldown_left or row.age / 4 for row in holders), default=0)
            return min(max(soonest, _SHORTEST_SLEEP), 0.9 * _HORIZON)
        return min(max(_SHARE_SLEPT * (turns - 0.5) * pace, _SHORTEST_SLEEP), _LONGEST_SLEEP)

    def _key(self, ticket: str) -> str:
        return keys.make(self._claim.tag, keys.LINE, ticket)
