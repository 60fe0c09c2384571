"""Gets a run its lock, or carries out what the policy says instead."""

import logging
import os
from contextlib import suppress
from functools import cache
from math import inf
from time import monotonic, sleep
from typing import Any, NoReturn

from celery.app.task import Context

from .. import signals
from ..db import keys, polling
from ..db.records import Holders, LockRequest, Row, describe_refusal
from ..db.store import Store
from ..errors import ConfigurationError, DBLockError, LockHeld, StoreUnavailable
from ..locks.acquirer import is_passing
from ..locks.lease import Hold
from ..locks.manager import patience
from ..waiting.endings import done_life
from ..waiting.handover import log_duplicate
from ..waiting.headers import Header
from ..waiting.schedule import in_order
from ..waiting.storing import Terms
from ..waiting.survey import FEW_LANES
from . import duplicates, policy, unique
from .apps import acquirer_of
from .delivery import Delivery
from .outcomes import Deferred, NotRun, skip
from .spec import Spec
from .succession import is_predecessor

logger = logging.getLogger("celery_dblock")

_HANDOVER = 0.1  # how long a worker slot is spent on a predecessor that is about to release
_TURN = 1.0  # between the decisions of a call that blocks


class Declined(Exception):
    """A skipped errback, which has no state to store."""


@cache
def _warn_of_missing_worker(task_name: str) -> None:
    logger.warning(
        "%s runs at once and locks only this call: debounce and scope='chain' act on messages, "
        "and an eager or direct call has none",
        task_name,
    )


class Acquisition:
    def __init__(
        self, task: Any, request: Any, delivery: Delivery | None, spec: Spec, holds: list[Hold]
    ) -> None:
        """``request`` is None for a direct call. ``holds`` is filled at once, for any ending."""
        self._task = task
        self._request = request
        self._delivery = delivery
        self._header = delivery.header if delivery else Header()
        self._spec = spec
        self._options = spec.options
        self._holds = holds
        self._acquirer = acquirer_of(task.app)
        self._call = self._acquirer.manager.call
        self._arrived_at = monotonic()
        self._predecessors: dict[tuple[str, int], bool] = {}

    @property
    def waited(self) -> float:
        return self._header.waited + monotonic() - self._arrived_at

    def acquire(self, args: Any, kwargs: Any) -> Hold:
        given = (self._delivery and self._delivery.locks) or self._header.given_locks
        self._locks = given or self._spec.locks(self._task, args, kwargs)
        if self._delivery:
            hold = self._in_worker(self._delivery)
        elif held := self._acquirer.reentered(self._locks):
            if self._options.on_lost == "stop":
                held.lease.check()
            return held
        elif self._request:
            hold = self._in_place("eager")
        else:
            is_errback = len(args) == 3 and isinstance(args[0], Context)
            hold = self._in_place("errback" if is_errback else "direct")
        self._acquirer.enter(hold)
        return hold

    def _in_worker(self, delivery: Delivery) -> Hold:
        """No trouble with the database may consume the message."""
        if (pause := delivery.not_before - monotonic()) > 0:
            sleep(min(pause, patience.get()))
        while True:
            try:
                return self._decide(delivery)
            except LockHeld:
                raise
            except DBLockError as error:
                logger.error("Task %s waits for the lock database: %s", self._name, error)
                while self._holds:
                    self._holds[-1].grant.unused = True
                    self._holds.pop().release(wait=False)
                if not delivery.is_broadcast:
                    raise Deferred(None) from None
                self._header.requeues += 1
                sleep(_TURN)

    def _decide(self, delivery: Delivery) -> Hold:
        task, request, manager = self._task, self._request, self._acquirer.manager
        outcome = self._in_place("broadcast") if delivery.is_broadcast else self._try(delivery)
        if duplicates.has_finished(manager, task, request, delivery):
            log_duplicate(task.name, request.id)
            raise NotRun("its first copy has finished")
        if not isinstance(outcome, Hold):
            self._refuse(self._action("worker", outcome), outcome)
        if self._options.folds:
            self._stand_as_newest(delivery)
        if self._options.unique and not self._options.folds:
            self._holds += unique.hold_while_running(self._acquirer, task, request, outcome)
        if outcome.lost:  # the checks above can stall; once the start is announced, it would fail
            raise StoreUnavailable(f"the lease on {outcome.tag!r} was lost before the task began")
        return outcome

    def _try(self, delivery: Delivery) -> Hold | Holders:
        if delivery.reservation:
            if hold := self._acquirer.transfer(delivery.reservation, self._lock_request()):
                return self._keep(hold)
            raise Deferred(None)  # its worker has given it back, so it is a waiter again
        if self._header.predecessor and (outcome := self._inherit()):
            return outcome
        if not self._header.is_unstorable and (self._options.debounce or self._is_behind_waiters()):
            return []
        is_plain = all(lock.is_plain for lock in self._locks)
        if not is_plain and delivery.may_be_outdated and (own := self._held_by(self._request.id)):
            return own
        return self._contend(self._options.wait)

    def _in_place(self, caller: policy.Caller) -> Hold:
        """With no message to store, a call that must wait does so where it is."""
        if caller in ("eager", "direct") and (
            self._options.debounce or self._options.scope == "chain"
        ):
            _warn_of_missing_worker(self._task.name)
        outcome = self._contend(self._options.wait)
        while not isinstance(outcome, Hold):
            # A lease that this very process keeps may never end, and a predecessor may linger.
            is_own = any(row.pid == os.getpid() for row in outcome) and caller == "eager"
            is_bounded = is_own or caller == "direct" or not self._options.runs_later
            longest = self._lock_request().ttl if is_bounded else inf
            if (action := self._action(caller, outcome)) != "block":
                self._refuse(action, outcome)
            if self.waited > longest and caller != "broadcast":
                self._refuse(policy.on_refusal(self._options, caller), outcome)
            if self._options.on_conflict == "replace" and caller != "direct":
                self._acquirer.stop(outcome)
            outcome = self._contend(_TURN)
        return outcome

    def _contend(self, wait: float) -> Hold | Holders:
        def goes_on(setback: Holders | DBLockError) -> bool:
            if isinstance(setback, DBLockError):
                return bool(wait) and not self._delivery and is_passing(setback)
            return bool(wait) or (not self._options.runs_later and self._follows(setback))

        outcome = self._acquirer.acquire(self._lock_request(), max(wait, _HANDOVER), goes_on)
        return self._keep(outcome) if isinstance(outcome, Hold) else outcome

    def _inherit(self) -> Hold | Holders:
        """Take over what the predecessor has reserved. Returns that one while it still runs."""
        owner, pause = self._header.reservation_owner, 0.001
        while True:
            holders = self._call(Store.holders, [lock.digest for lock in self._locks])
            if rows := in_order((row for row in holders if row.owner == owner), self._locks):
                tokens = {row.key: row.token for row in rows}
                hold = self._acquirer.transfer((tokens, owner), self._lock_request())
                return self._keep(hold) if hold else []
            before = [
                row for row in holders if row.running and row.owner == self._header.predecessor
            ]
            if not before or pause > _HANDOVER / 2:
                return before
            sleep(pause := 2 * pause)

    def _is_behind_waiters(self) -> bool:
        """A task that would wait joins the queue. A sharer that would not still passes nobody."""
        shared = [lock.digest for lock in self._locks if lock.shared]
        if not (self._options.runs_later or shared):
            return False
        with suppress(ConfigurationError):  # without the waiters' table, nobody waits in it
            if self._options.runs_later:
                return self._call(polling.any_on, [lock.digest for lock in self._locks])
            return any(
                not lock.shared and lock.digest in shared
                for head in self._call(polling.heads, shared, FEW_LANES)
                if not head.stranded and head.due_at <= head.now
                for lock in head.wanted
            )
        return False

    def _stand_as_newest(self, delivery: Delivery) -> None:
        """A trigger that a busy worker delayed must not run after a later one of its sender."""
        if series := self._header.series(self._task.name, self._locks):
            key, sent_at = keys.NEWEST + series, self._header.sent_at
            newest = max((row.token for row in self._call(Store.read, [key])), default=0)
            if newest > sent_at:
                self._skip([], f"{self._locks[0].tag!r} has been run by a newer copy")
            if newest < sent_at:
                self._call(Store.mark, {key: done_life(delivery.visibility_timeout)}, sent_at)

    def _refuse(self, action: policy.Action, holders: Holders) -> NoReturn:
        tag, options = self._locks[0].tag, self._options
        reason = describe_refusal(holders) if holders else f"others are waiting for {tag!r}"
        if action == "store":
            self._report(holders, "queued", logging.DEBUG, reason)
            meets_itself = any(row.task_id == self._request.id and row.running for row in holders)
            raise Deferred(
                Terms(
                    *(self._locks, options.waiting_policy, options.debounce, options.debounce_max),
                    resumes=self._resumes,
                    waits_for_itself=meets_itself and self._header.redelivered,
                )
            )
        if self._delivery:
            unique.end(self._task, self._request)
        if action == "skip":
            self._skip(holders, reason)
        self._report(holders, "raised", logging.DEBUG, reason)
        raise LockHeld(reason)

    def _skip(self, holders: Holders, reason: str) -> NoReturn:
        self._report(holders, "skipped", logging.INFO, reason)
        if not self._request:
            raise Declined
        skip(self._task, self._request, LockHeld(reason))

    def _action(self, caller: policy.Caller, holders: Holders) -> policy.Action:
        is_moot = self._options.runs_later and caller != "direct"  # and may cost a query
        return policy.on_conflict(self._options, caller, not is_moot and self._follows(holders))

    def _follows(self, holders: Holders) -> bool:
        running = (row for row in holders if row.running)
        return any(self._is_predecessor(row, len(holders) == 1) for row in running)

    def _is_predecessor(self, row: Row, ask_backend: bool) -> bool:
        # Remembered, so that a successor that polls asks the result backend only once.
        state = row.owner, row.finishing
        if state not in self._predecessors:
            found = is_predecessor(row, self._task, self._known_ids, ask_backend)
            self._predecessors[state] = found
        return self._predecessors[state]

    def _held_by(self, task_id: str) -> Holders:
        holders = self._call(Store.holders, [lock.digest for lock in self._locks])
        return [row for row in holders if row.running and row.task_id == task_id]

    def _lock_request(self) -> LockRequest:
        request, options = self._request, self._options
        return self._acquirer.request(
            self._locks,
            options.ttl or self._acquirer.settings.ttl,
            task_id=str(request.id) if request else self._acquirer.current_task()[0],
            task_name=self._task.name,
            min_hold=options.min_hold,
            displaces="own_cooldown" if options.min_hold and self._resumes else "nobody",
            stops_holder=options.on_lost == "stop",
            wakes=options.runs_later or bool(self._delivery and self._delivery.reservation),
        )

    def _keep(self, hold: Hold) -> Hold:
        hold.grant.unused = True
        hold.grant.awaited = bool(self._delivery and self._delivery.reservation)
        self._holds.append(hold)
        return hold

    def _report(self, holders: Holders, outcome: str, level: int, reason: str) -> None:
        logger.log(level, "Task %s %s: %s", self._name, outcome, reason)
        if signals.lock_refused.receivers:
            signals.lock_refused.send(
                self._task,
                task_id=self._request and self._request.id,
                tag=holders[0].tag if holders else self._locks[0].tag,
                holders=[row.info() for row in holders],
                outcome=outcome,
            )

    @property
    def _resumes(self) -> bool:
        """Whether an earlier try of this task may have begun the tag's cooldown."""
        header = self._header
        return bool(
            self._request and (self._request.retries or header.redelivered or header.requeues)
        )

    @property
    def _known_ids(self) -> list[str]:
        request = self._request
        return [request.id, request.parent_id, *self._header.forgotten] if request else []

    @property
    def _name(self) -> str:
        return f"{self._task.name}[{self._request.id if self._request else ''}]"
