"""Finds the waiters whose turn has come, and hands them to this worker's consumer.

1. A poll, or a release in this worker, names tags whose waiters may be able to run.
2. Read the first waiter of each of their lanes, and their holders. ``schedule`` picks the next.
3. Claim the waiter and reserve its tags, in one commit. Of two workers, one wins.
4. Give its message to Celery's own handler. The task takes the reservation over as it starts.

Only the poll is a guarantee: a ``Locker``, a lapse or another worker tells this one nothing.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from itertools import islice, product
from math import inf
from time import monotonic
from typing import Any

from kombu.exceptions import ContentDisallowed, DecodeError

from ..background import Background, Jobs
from ..db import keys, waiters
from ..db.records import FOR_WAITER, Holders, Lock, LockRequest
from ..db.store import Store
from ..db.waiters import ROUTE_LIFE, Waiter
from ..errors import ConfigurationError, DBLockError
from ..locks.acquirer import Acquirer
from ..locks.lease import Hold
from .broker import Broker
from .capacity import Capacity
from .endings import Endings, claim_request, done_life
from .handover import Handover
from .intake import explain
from .messages import Envelope
from .schedule import inherited, schedule

logger = logging.getLogger("celery_dblock")

# Seconds for each statement of a poll. With the keeper's one look for stops a second, renewals
# and routes, a worker that has nothing to start stays under five statements a second.
_PACE, _IDLE_PACE = 0.32, 0.5
_TAGS_PER_SURVEY = 200
_ROOM_POLL = 0.002, 0.05
_COMPLAIN_EVERY = 60


def survey(store: Store, digests: Collection[str]) -> tuple[list[Waiter], Holders, int]:
    """The lanes' heads and the holders, of these tags and of all that their waiters also want.

    Heads are read first: a waiter that starts meanwhile is then seen twice, and never missed.
    """
    heads: list[Waiter] = []
    known: set[str] = set()
    statements = 0
    while unread := list(islice(set(digests) - known, _TAGS_PER_SURVEY)):
        heads += waiters.heads(store, unread)
        known.update(unread)
        digests = {*digests, *(lock.digest for head in heads for lock in head.wanted)}
        statements += 1
    wanted = {lock.digest for head in heads for lock in head.wanted}
    return heads, store.holders(wanted) if heads else [], statements + bool(heads)


class Dispatcher:
    def __init__(
        self, consumer: Any, acquirer: Acquirer, broker: Broker, ttl_of: Callable[[Any], float]
    ) -> None:
        self.jobs = Jobs("waiters")
        self.broker_names = {broker.name}  # and those by which senders turn out to know it
        self._consumer = consumer
        self._app = consumer.app
        self._acquirer = acquirer
        self._call = acquirer.manager.call
        self._ttl_of = ttl_of
        self._done_life = done_life(broker.visibility_timeout)
        self._capacity = Capacity(consumer)
        self._endings = Endings(self._app, acquirer, broker, consumer)
        self._deliver: Callable[[Handover], None] | None = None
        self._queues: set[str] = set()
        self._handovers: dict[str, Handover] = {}
        self._due: dict[str, float] = {}  # when to survey each tag
        self._ready: dict[str, None] = {}  # tags with a waiter for which there was no room
        self._killers: set[str] = set()
        self._poll_at = self._advertise_at = self._complain_at = self._ready_at = 0.0
        self._polled_to = ""
        self._loop = Background("dispatch", self._step)
        self._ender = Background("endings", self._finish_ended)

    def start(self, deliver: Callable[[Handover], None]) -> None:
        self._deliver, self._poll_at = deliver, 0
        self._loop.run_by(0)

    def stop(self) -> None:
        """Celery drops the messages that it has not started, without a word to their channel."""
        self._deliver = None
        for handover in list(self._handovers.values()):
            if not handover.has_started:
                self.jobs.add(lambda handover=handover: self._withdraw(handover))  # type: ignore[misc]

    def wake(self, digests: Iterable[str]) -> None:
        self._due.update(dict.fromkeys(digests, 0))
        self._loop.run_by(0)

    def look_for_ended(self) -> None:
        self._ender.run_by(0)

    # Finding.

    def _step(self) -> float:
        state, task_consumer = self._consumer.controller.state, self._consumer.task_consumer
        is_stopping = any(
            f is not None and f is not False for f in (state.should_stop, state.should_terminate)
        )
        if not self._deliver or not task_consumer or is_stopping:
            return inf
        self._queues = {queue.name for queue in task_consumer.queues}
        now = monotonic()
        try:
            due = [tag for tag, at in list(self._due.items()) if at <= now][:_TAGS_PER_SURVEY]
            for tag in due:
                del self._due[tag]
            if tags := due or list(islice(self._ready, self._room() if self._ready else 0)):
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
        return 0 if self._room() else min(next_at, monotonic() + pause)

    def _poll(self) -> None:
        found = self._call(waiters.poll, self._polled_to, self.broker_names)
        self._polled_to, statements = found.go_on_after, 1
        self._room()  # keeps its measure of this worker's speed fresh
        if found.ended:
            self.look_for_ended()
        if found.any_lanes and monotonic() >= self._advertise_at:
            self._advertise()
        if tags := found.tags - self._ready.keys():
            statements += self._dispatch(tags)
        self._poll_at = monotonic() + (_PACE * statements if found.any_lanes else _IDLE_PACE)

    def _advertise(self) -> None:
        """Mark the waiters' routes that this worker serves, so that they do not look stranded."""
        everything = product(list(self.broker_names), self._queues, list(self._app.tasks))
        served = {waiters.route_of(*route) for route in everything}
        routes = served.intersection(self._call(waiters.routes))
        self._call(Store.mark, {keys.ROUTE + route: ROUTE_LIFE for route in routes})
        self._advertise_at = monotonic() + ROUTE_LIFE / 3

    def _dispatch(self, tags: Collection[str]) -> int:
        """Returns how many statements it spent in vain."""
        heads, holders, statements = self._call(survey, tags)
        plan, now = schedule(heads, holders, self._is_mine), monotonic()
        for tag in tags:
            self._ready.pop(tag, None)
        for tag, seconds in plan.look_again_in.items():
            self._due.setdefault(tag, now + seconds)
        if plan.stop:
            self._acquirer.stop(plan.stop)
        if plan.stale:
            self._call(waiters.end, [waiter.attempt for waiter in plan.stale], waiters.SUPERSEDED)
            self.wake(lock.digest for waiter in plan.stale for lock in waiter.wanted)
            self.look_for_ended()
        room = self._room(bool(plan.start))
        if plan.start[room:]:
            self._ready.update({waiter.wanted[0].digest: None for waiter in plan.start[room:]})
            self._ready_at = now
        texts = {head.lane[: keys.DIGEST_LENGTH]: head.tag for head in heads}
        self._fetch(plan.start[:room], texts, holders)
        return 0 if plan.start[:room] else statements + bool(plan.stop)

    def _is_mine(self, waiter: Waiter) -> bool:
        name = waiter.task_name
        can_run = waiter.broker in self.broker_names and waiter.queue in self._queues
        if not can_run or name not in self._app.tasks:
            return False
        # Under a rate limit one at a time, since each keeps its tags while it awaits its token.
        is_limited = self._consumer.task_buckets.get(name)
        return not (is_limited and any(h.waiter.task_name == name for h in self._unstarted()))

    def _unstarted(self) -> list[Handover]:
        return [handover for handover in list(self._handovers.values()) if not handover.has_started]

    def _room(self, are_ready: bool = False) -> int:
        unstarted = self._unstarted()
        in_transit = sum(not handover.has_arrived for handover in unstarted)
        return self._capacity.room(in_transit, len(unstarted), are_ready or bool(self._ready))

    def _complain(self, error: DBLockError) -> None:
        if monotonic() >= self._complain_at:
            self._complain_at = monotonic() + _COMPLAIN_EVERY
            level = logging.ERROR if isinstance(error, ConfigurationError) else logging.WARNING
            logger.log(level, "Cannot look for waiters, still trying: %s", explain(error))

    # Fetching.

    def _fetch(self, chosen: list[Waiter], texts: dict[str, str], holders: Holders) -> None:
        acquirer = self._acquirer
        for waiter in chosen:
            if not self._is_mine(waiter) or not all(x.digest in texts for x in waiter.wanted):
                continue
            locks = tuple(lock._replace(tag=texts[lock.digest]) for lock in waiter.wanted)
            reserve = self._reservation_request(waiter, locks, holders)
            requests = [claim_request(acquirer, waiter.attempt, reserve.ttl, waiter.task_id)]
            rows = inherited(waiter, holders)
            outcomes: list[Any] = acquirer.acquire_each(requests if rows else [*requests, reserve])
            is_handed_over = False
            try:
                if rows and isinstance(outcomes[0], Hold):
                    tokens = {row.key: row.token for row in rows}
                    outcomes.append(acquirer.transfer((tokens, rows[0].owner), reserve))
                if all(isinstance(outcome, Hold) for outcome in outcomes):
                    is_handed_over = self._hand_over(waiter, *outcomes)
            finally:
                for hold in outcomes:
                    if isinstance(hold, Hold) and not is_handed_over:
                        hold.grant.awaited = True
                        hold.release(wait=False)
            for outcome in outcomes:
                if isinstance(outcome, DBLockError):
                    raise outcome
            if is_handed_over:
                self._capacity.note_fetch()
                self.wake(lock.digest for lock in locks if lock.limit > 1 or lock.shared)

    def _reservation_request(
        self, waiter: Waiter, locks: tuple[Lock, ...], holders: Holders
    ) -> LockRequest:
        has_cooldown = any(not row.running and row.task_id == waiter.task_id for row in holders)
        return self._acquirer.request(
            *(locks, self._ttl_of(self._app.tasks[waiter.task_name]), FOR_WAITER),
            task_id=waiter.task_id,
            task_name=waiter.task_name,
            displaces="own_cooldown" if has_cooldown else "nobody",
            wakes=True,
        )

    def _hand_over(self, waiter: Waiter, claim: Hold, reservation: Hold) -> bool:
        found = self._call(waiters.fetch, waiter.attempt)
        if not found:
            self._call(waiters.remove, [waiter.attempt])
            return False
        waiter, data = found
        if waiter.ends_at <= waiter.now:
            return False
        handover = Handover(
            self._app, Envelope.unpack(data), waiter, claim, reservation, self._settle
        )
        handover.has_killed_a_child = waiter.attempt in self._killers
        try:
            handover.decode()
        except (ContentDisallowed, DecodeError) as error:  # Celery would log its arguments
            name = f"{waiter.task_name}[{waiter.task_id}]"
            logger.error("Task %s is dropped: decoding it gave %s", name, type(error).__name__)
            self._call(waiters.end, [waiter.attempt], "refused as undecodable")
            return False
        self._handovers[waiter.attempt] = handover
        if deliver := self._deliver:
            deliver(handover)
        else:
            handover.reject(requeue=True)
        return True

    # Settling.

    def _settle(self, handover: Handover, is_over: bool) -> None:
        attempt = handover.waiter.attempt
        if self._handovers.get(attempt) is handover:
            del self._handovers[attempt]
        is_suspect = handover.has_killed_a_child and not is_over
        (self._killers.add if is_suspect else self._killers.discard)(attempt)

        def write() -> None:
            if is_over and not handover.has_started:
                self._call(Store.mark, {keys.DONE + attempt: self._done_life})
            if is_over:
                self._call(waiters.remove, [attempt])
            handover.claim.release(wait=not is_over)
            handover.reservation.release(wait=False)
            if not is_over or handover.waiter.policy == "ordered":
                self.wake(lock.digest for lock in handover.locks)

        self.jobs.add(write)

    def _withdraw(self, handover: Handover) -> None:
        """Without its reservation the task cannot start. If it has just started, it says so."""
        handover.reservation.release(wait=True)

        def give_back() -> None:
            if not handover.has_started:
                handover.reject(requeue=True)

        self.jobs.add(give_back, delay=1 if handover.reservation.lost else 0)

    def _finish_ended(self) -> float:
        try:
            return 0 if self._endings.finish(self.broker_names) else inf
        except DBLockError:
            return inf  # the poll reports the outage, and finds them again
