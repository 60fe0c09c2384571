"""Finds the waiters whose turn has come on this worker.

A poll, or a release in this worker, names tags whose waiters may be able to run. Their lanes and
holders are surveyed, ``schedule`` picks the next waiters, and they are handed over if there is
room. Only the poll is a guarantee: a ``Locker``, a lapse or another worker tells this one nothing.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from math import inf
from time import monotonic
from typing import Any

from ..background import Background, Jobs
from ..db import polling, waiters
from ..db.lanes import SUPERSEDED, Waiter
from ..db.records import FOR_WAITER
from ..db.store import Store
from ..errors import ConfigurationError, DBLockError
from ..locks.acquirer import Acquirer
from .broker import Broker
from .capacity import Capacity, is_stopping
from .endings import Endings
from .handover import Handover, Handovers
from .intake import explain
from .routes import Routes
from .schedule import schedule
from .survey import FEW_LANES, MANY_LANES, MOST_TAGS, survey

logger = logging.getLogger("celery_dblock")

# Seconds for each statement of a poll. With the keeper's one look for stops a second, renewals
# and routes, a worker that has nothing to start stays under five statements a second.
_PACE, _IDLE_PACE = 0.32, 0.5
_GATHER = 0.02
_ROOM_POLL = 0.002, 0.05
_MOST_READY = 1000
_COMPLAIN_EVERY = 60


class Dispatcher:
    def __init__(
        self, consumer: Any, acquirer: Acquirer, broker: Broker, ttl_of: Callable[[Any], float]
    ) -> None:
        self.jobs = Jobs("waiters")
        self.routes = Routes(consumer.app, broker.name, acquirer.manager.call)
        self._consumer = consumer
        self._acquirer = acquirer
        self._call = acquirer.manager.call
        self._handovers = Handovers(consumer.app, acquirer, broker, self.jobs, ttl_of, self.wake)
        self._capacity = Capacity(consumer)
        self._endings = Endings(consumer.app, acquirer, broker, consumer)
        self._due: dict[str, float] = {}  # when to survey each tag
        self._ready: dict[str, str] = {}  # tags with a waiter that had no room, and its task
        self._poll_at = self._complain_at = self._ready_at = 0.0
        self._polled_to = ""
        self._loop = Background("dispatch", self._step, may_spawn=True)
        self._ender = Background("endings", self._finish_ended, may_spawn=True)

    def start(self, deliver: Callable[[Handover], None]) -> None:
        self._handovers.deliver, self._poll_at = deliver, 0
        self._loop.run_by(0)

    def stop(self) -> None:
        self._handovers.stop()

    def wake(self, digests: Iterable[str]) -> None:
        self._due.update(dict.fromkeys(digests, 0))
        self._loop.run_by(0)

    def wake_soon(self, digests: Iterable[str]) -> None:
        """For new waiters, whose tags are likely still held. A burst then shares its surveys."""
        due = monotonic() + _GATHER
        for digest in digests:
            if self._due.setdefault(digest, due) > due:
                self._due[digest] = due
        self._loop.run_by(due)

    def look_for_ended(self) -> None:
        self._ender.run_by(0)

    def _step(self) -> float:
        task_consumer = self._consumer.task_consumer
        if not self._handovers.deliver or not task_consumer or is_stopping(self._consumer):
            return inf
        self.routes.queues = {queue.name for queue in task_consumer.queues}
        now = monotonic()
        try:
            due = [tag for tag, at in list(self._due.items()) if at <= now][:MOST_TAGS]
            for tag in due:
                del self._due[tag]
            if tags := due + self._next_ready():
                self._dispatch(tags)
            if now >= self._poll_at:
                self._poll()
        except DBLockError as error:
            self._poll_at = monotonic() + 3 * _PACE
            self._ready.clear()
            self._complain(error)
        next_at = min(self._poll_at, min(list(self._due.values()), default=inf))
        if not self._ready:
            return next_at
        # A slot that is about to come free is worth a quick look; a busy worker is not.
        pause = min(max((now - self._ready_at) / 4, _ROOM_POLL[0]), _ROOM_POLL[1])
        return 0 if self._next_ready() else min(next_at, monotonic() + pause)

    def _poll(self) -> None:
        found = self._call(polling.poll, self._polled_to, self.routes.broker_names)
        self._polled_to, statements = found.go_on_after, 1
        self._room()  # keeps its measure of this worker's speed fresh
        if found.ended:
            self.look_for_ended()
        if found.any_lanes:
            self.routes.advertise()
        if found.stuck and self._capacity.free_slots > 0:
            statements += self._take_over(found.stuck)
        if len(self._ready) < _MOST_READY and (tags := found.tags - self._ready.keys()):
            statements += self._dispatch(tags)
        self._poll_at = monotonic() + (_PACE * statements if found.any_lanes else _IDLE_PACE)

    def _dispatch(self, tags: Collection[str], lanes: int = FEW_LANES) -> int:
        """Returns how many statements it spent in vain."""
        found = self._call(survey, tags, lanes)

        def is_mine(waiter: Waiter) -> bool:
            is_known = all(lock.digest in found.tags for lock in waiter.wanted)
            return is_known and self.routes.serves(waiter)

        plan, now = schedule(found.heads, found.holders, is_mine), monotonic()
        for tag in tags:
            self._ready.pop(tag, None)
        for tag, seconds in plan.look_again_in.items():
            self._due.setdefault(tag, now + seconds)
        if plan.stop:
            self._acquirer.stop(plan.stop)
        if plan.stale:
            self._call(waiters.end, [waiter.attempt for waiter in plan.stale], SUPERSEDED)
            self.wake(lock.digest for waiter in plan.stale for lock in waiter.wanted)
            self.look_for_ended()
        statements = found.statements + bool(plan.stop)
        if not plan.start and lanes < MANY_LANES and (open_tags := found.crowded - plan.full):
            return statements + self._dispatch(open_tags, MANY_LANES)
        room = self._room(bool(plan.start))
        for waiter in plan.start:
            if room and not self._is_throttled(waiter.task_name):
                room, statements = room - 1, 0
                if self._handovers.fetch(waiter, found):
                    self._capacity.note_fetch()
            else:
                self._ready[waiter.wanted[0].digest], self._ready_at = waiter.task_name, now
        return statements

    def _take_over(self, tags: Collection[str]) -> int:
        """Free the waiters that a busy worker has fetched and not started, if this one can."""
        holders = self._call(Store.holders, list(islice(tags, MOST_TAGS)))
        reserved = [row for row in holders if FOR_WAITER in row.owner]
        theirs = self._call(waiters.of_tasks, [row.task_id for row in reserved])
        mine = {
            waiter.task_id
            for waiter in theirs
            if self.routes.serves(waiter) and not self._consumer.task_buckets.get(waiter.task_name)
        }
        self._acquirer.pass_stuck_waiters([row for row in reserved if row.task_id in mine])
        if mine:
            self.wake(tags)
        return 2

    def _next_ready(self) -> list[str]:
        if not self._ready:
            return []
        throttled = set(filter(self._is_throttled, set(self._ready.values())))
        tags = (tag for tag, name in self._ready.items() if name not in throttled)
        return list(islice(tags, min(self._room(), MOST_TAGS)))

    def _is_throttled(self, task_name: str) -> bool:
        """Under a rate limit one at a time, since each keeps its tags while it awaits its token."""
        has_limit = self._consumer.task_buckets.get(task_name)
        unstarted = self._handovers.unstarted() if has_limit else []
        return any(handover.waiter.task_name == task_name for handover in unstarted)

    def _room(self, are_ready: bool = False) -> int:
        unstarted = self._handovers.unstarted()
        in_transit = sum(not handover.has_arrived for handover in unstarted)
        return self._capacity.room(in_transit, len(unstarted), are_ready or bool(self._ready))

    def _complain(self, error: DBLockError) -> None:
        if monotonic() >= self._complain_at:
            self._complain_at = monotonic() + _COMPLAIN_EVERY
            level = logging.ERROR if isinstance(error, ConfigurationError) else logging.WARNING
            logger.log(level, "Cannot look for waiters, still trying: %s", explain(error))

    def _finish_ended(self) -> float:
        try:
            return 0 if self._endings.finish(self.routes.broker_names) else inf
        except DBLockError:
            return inf  # the poll reports the outage, and finds them again
