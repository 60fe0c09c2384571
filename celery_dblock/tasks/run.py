"""One execution of a locked task, from its arrival to the release of all that it acquired."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from celery import states
from celery.exceptions import TaskRevokedError
from celery.signals import task_postrun, task_prerun

from .. import signals
from ..db.records import Lock, LockRequest
from ..db.store import Store
from ..errors import DBLockError, LeaseLost
from ..locks.lease import Hold, Lease
from ..locks.manager import patience
from ..waiting import headers
from ..waiting.results import ignores_result
from . import duplicates, events, unique
from .acquisition import Acquisition, Declined
from .delivery import delivery_of
from .interrupt import Interrupter, Stopped
from .outcomes import Deferred, NotRun, skip
from .spec import DECLARATION, Spec, is_locked
from .subprocesses import Subprocesses
from .succession import must_announce_finish

logger = logging.getLogger("celery_dblock")

_TRACKS_START = "_dblock_tracks_start"
_runs: ContextVar[tuple["Run", ...]] = ContextVar("runs", default=())


def current_lease() -> Lease:
    """The lease of the locked task that is running in this thread or greenlet."""
    for run in reversed(_runs.get()):
        if run.hold:
            return run.hold.lease
    raise DBLockError("current_lease() was called outside a locked task")


class Successor(NamedTuple):
    """The message to which a run with ``scope="chain"`` passes its tags."""

    locks: tuple[Lock, ...]
    owner: str
    lifetime: float
    task_id: str
    task_name: str


class Run:
    def __init__(self, task: Any, request: Any) -> None:
        """``request`` is None for a direct call."""
        self.task = task
        self.request = request
        self.delivery = delivery_of(request)
        self.has_begun = False
        self.hold: Hold | None = None
        self.successor: Successor | None = None
        # Noted now, since some versions of Celery take the link off the chain before they send it.
        links = request and request.chain
        self.next_link_id = links[-1].get("options", {}).get("task_id") if links else None
        self._holds: list[Hold] = []
        self._started_at: float | None = None
        if request and request.headers:  # so that no retry or replacement inherits them
            request.headers.pop(headers.NAME, None)
            request.headers.pop(headers.UNIQUE, None)

    def execute(self, spec: Spec, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.has_begun = True
        acquisition = Acquisition(self.task, self.request, self.delivery, spec, self._holds)
        self.hold = hold = self._in_time(acquisition.acquire, args, kwargs)
        self._announce_start(hold)
        stops = spec.options.on_lost == "stop"
        call = partial(body, *args, **kwargs)
        try:
            if self._holds:  # else the caller holds the tag, and answers for it
                self._started_at = monotonic()
                self._signal(signals.lock_acquired, waited=acquisition.waited)
                with Subprocesses(hold, stops):
                    result = Interrupter(hold).run(call) if stops else call()
            else:
                result = call()
        except (Exception, Stopped) as error:
            self._end_if_stopped(hold)
            if isinstance(error, LeaseLost) and not error.args and hold.lost:
                error.args = hold.error().args  # another thread raised it, by its type alone
            raise
        finally:
            if self._holds and self.request and not hold.lost:
                self._in_time(self._announce_finish, spec, hold)
        self._end_if_stopped(hold)
        if stops and hold.lost:
            raise hold.error()
        return result

    def end(self, state: str | None = None) -> None:
        """Idempotent, since no single hook of Celery's covers every ending."""
        hold, started_at = self.hold, self._started_at
        if hold and started_at and self.delivery:
            run_time = monotonic() - started_at
            duplicates.remember_finish(hold.manager, self.task, self.delivery, state, run_time)
            if state not in (None, states.RETRY):
                unique.drop_standby(self.task, self.request)
            self._pass_on(hold)
        for each in self._holds:
            each.release(wait=not self.delivery)
        if hold and started_at:
            self._started_at = None
            if lost := hold.lost:
                logger.warning("Task %s lost its lock on %r", self.task.name, hold.tag)
            signal = signals.lock_lost if lost else signals.lock_released
            self._signal(signal, held=monotonic() - started_at)

    def _in_time(self, action: Callable[..., Any], *args: Any) -> Any:
        """A silent database must not use up the task's time limit, which would fail it."""
        task = self.task
        limits = (
            (*(self.request.timelimit or ()), task.time_limit, task.soft_time_limit)
            if self.delivery
            else ()
        )
        reset = patience.set(min(filter(None, limits), default=inf) / 2)
        try:
            return action(*args)
        finally:
            patience.reset(reset)

    def _announce_start(self, hold: Hold) -> None:
        task, request = self.task, self.request
        if delivery := self.delivery:
            is_here = delivery.main_pid == os.getpid()
            if is_here and delivery.start_number and events.is_terminating():
                raise Deferred(None)  # a cold shutdown gives the message back
            duplicates.remember_start(hold.manager, task, delivery)
            if delivery.start_number:
                (events.receive if is_here else hold.manager.relay)(
                    {"started": delivery.start_number}
                )
        if self._holds:
            hold.grant.unused = False
        if self.delivery and _TRACKS_START in vars(task) and not ignores_result(task, request):
            where = {"pid": os.getpid(), "hostname": request.hostname}
            task.backend.store_result(request.id, where, states.STARTED, request=request)

    def _end_if_stopped(self, hold: Hold) -> None:
        if self._holds and hold.grant.stopped:
            reason = f"it was stopped to free {hold.tag!r}"
            if not self.request:
                raise LeaseLost(reason) from None
            logger.info("Task %s[%s] is revoked: %s", self.task.name, self.request.id, reason)
            skip(self.task, self.request, TaskRevokedError(reason))

    def _announce_finish(self, spec: Spec, hold: Hold) -> None:
        # With several holders, asking the result backend would cost a round trip for each.
        has_peers = not all(lock.is_plain for lock in hold.locks)
        if spec.options.unique or has_peers or must_announce_finish(self.task, self.request):
            with suppress(DBLockError):
                hold.manager.call(Store.mark_finishing, [each.grant for each in self._holds])

    def _pass_on(self, hold: Hold) -> None:
        successor, self.successor = self.successor, None
        if successor and not hold.released and not hold.grant.stopped:
            wanted = {lock.key for lock in successor.locks}
            held = zip(hold.locks, hold.grant.tokens.items(), strict=True)
            tokens = dict(row for lock, row in held if lock.key in wanted)
            to = LockRequest(*successor[:3], os.getpid(), *successor[3:], renew=False)
            with suppress(DBLockError):
                hold.manager.transfer((tokens, hold.grant.owner), to)

    def _signal(self, signal: Any, **details: float) -> None:
        if signal.receivers and self.hold:
            task_id, lease = self.request and self.request.id, self.hold.lease
            signal.send(self.task, task_id=task_id, tag=lease.tag, token=lease.token, **details)


def run_locked(task: Any, spec: Spec, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    traced = _innermost(task)
    if traced and not traced.has_begun:
        try:
            return traced.execute(spec, body, args, kwargs)
        except NotRun as outcome:
            outcome.__traceback__ = None  # Celery would copy, format and pickle every frame
            raise
    direct = Run(task, None)
    outer = _runs.set((*_runs.get(), direct))
    try:
        return direct.execute(spec, body, args, kwargs)
    except Declined:
        return None
    finally:
        try:
            direct.end()
        finally:
            _runs.reset(outer)


def end_run(task: Any, state: str | None) -> None:
    """Does nothing in the pool's parent, where Celery may call hooks while the child lives."""
    if (run := _innermost(task)) and run.request:
        run.end(state)


def worker_run() -> Run | None:
    """The locked run that this thread or greenlet has from a worker."""
    return next((run for run in _runs.get() if run.delivery), None)


def is_under_lock(declaration: object) -> bool:
    """Whether the running task is one that was made from this use of the decorator."""
    runs = _runs.get()
    classes = type(runs[-1].task).__mro__ if runs and runs[-1].hold else ()
    return any(vars(cls).get(DECLARATION) is declaration for cls in classes)


def track_start_after_lock(task: Any) -> None:
    """Celery would write STARTED for a task that only waits, even over another copy's result."""
    if task.track_started:
        vars(task).update({"track_started": False, _TRACKS_START: True})


def _innermost(task: Any) -> Run | None:
    runs = _runs.get()
    return runs[-1] if runs and runs[-1].task is task else None


@task_prerun.connect
def _begin(sender: Any, **_: Any) -> None:
    if is_locked(sender):
        _runs.set((*_runs.get(), Run(sender, sender.request)))


@task_postrun.connect
def _end(sender: Any, state: str | None = None, **_: Any) -> None:
    if (run := _innermost(sender)) and run.request:
        try:
            run.end(state)
            # It failed, or a hook turned it away, before it could take its reservation over.
            is_ours_to_end = run.has_begun and state == states.IGNORED
            if not run.hold and state != states.RETRY and not is_ours_to_end:
                unique.end(sender, run.request)
        finally:
            _runs.set(_runs.get()[:-1])
