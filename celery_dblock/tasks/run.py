"""One execution of a locked task, from its arrival to the release of all that it took."""

import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any

from celery import states
from celery.signals import task_postrun, task_prerun

from .. import signals
from ..db.store import Store
from ..errors import DBLockError, LeaseLost
from ..locks.lease import Lease
from . import line, unique
from .admission import Admission
from .interrupt import Interrupter
from .spec import DECLARATION, Spec, is_locked
from .started import store_started
from .succession import must_announce_finish

logger = logging.getLogger("celery_dblock")

_runs: ContextVar[tuple["Run", ...]] = ContextVar("runs", default=())


def current_lease() -> Lease:
    """The lease of the locked task that is running in this thread or greenlet."""
    for run in reversed(_runs.get()):
        if run.lease:
            return run.lease
    raise DBLockError("current_lease() was called outside a locked task")


class Run:
    def __init__(self, task: Any, request: Any) -> None:
        """``request`` is None for a direct call."""
        self.task = task
        self.request = request
        self.begun = False
        self.lease: Lease | None = None
        self._taken: list[Lease] = []
        self._acquired_at: float | None = None

    def execute(self, spec: Spec, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.begun = True
        admission = Admission(self.task, self.request, spec, self._taken)
        self.lease = lease = admission.admit(args, kwargs)
        if self.request:
            store_started(self.task, self.request)
        stops = spec.options.on_lost == "stop"
        call = partial(body, *args, **kwargs)
        try:
            if self._taken:  # else the caller holds the tag, and answers for it
                self._acquired_at = monotonic()
                self._signal(signals.lock_acquired, waited=admission.waited)
                result = Interrupter(lease).run(call) if stops else call()
            else:
                result = call()
        except LeaseLost as error:
            if not error.args and lease.lost:  # raised from another thread, by its type alone
                error.args = lease._error().args
            raise
        finally:
            if self._acquired_at and spec.options.on_conflict == "queue":
                line.note_run_time(lease._grant.key, monotonic() - self._acquired_at)
            if self._taken and self.request and not lease.lost:
                self._announce_finish(spec)
        if stops and lease.lost:
            lease.check()
        return result

    def end(self) -> None:
        """Idempotent, since no single hook of Celery's covers every ending."""
        for lease in self._taken:
            lease._end(wait=self.request is None or self.request.is_eager)
        if self.lease and self._acquired_at:
            held, self._acquired_at = monotonic() - self._acquired_at, None
            if lost := self.lease.lost:
                logger.warning("Task %s lost its lock on %r", self.task.name, self.lease.tag)
            self._signal(signals.lock_lost if lost else signals.lock_released, held=held)

    def _announce_finish(self, spec: Spec) -> None:
        options = spec.options
        # With a limit, asking the result backend would cost a round trip for each holder.
        if options.unique or options.limit > 1 or must_announce_finish(self.task, self.request):
            with suppress(DBLockError):
                grants = [lease._grant for lease in self._taken]
                self._taken[0]._manager.call(Store.mark_finishing, grants)

    def _signal(self, signal: Any, **details: float) -> None:
        if signal.receivers and self.lease:
            task_id = self.request and self.request.id
            lease = self.lease
            signal.send(self.task, task_id=task_id, tag=lease.tag, token=lease.token, **details)


def run_locked(task: Any, spec: Spec, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    traced = _innermost(task)
    if traced and not traced.begun:
        return traced.execute(spec, body, args, kwargs)
    direct = Run(task, None)
    outer = _runs.set((*_runs.get(), direct))
    try:
        return direct.execute(spec, body, args, kwargs)
    finally:
        try:
            direct.end()
        finally:
            _runs.reset(outer)


def end_run(task: Any) -> None:
    """Does nothing in the pool's parent, where Celery may call hooks while the child lives."""
    if (run := _innermost(task)) and run.request:
        run.end()


def is_under_lock(declaration: object) -> bool:
    """Whether the running task is one that was made from this use of the decorator."""
    runs = _runs.get()
    classes = type(runs[-1].task).__mro__ if runs and runs[-1].lease else ()
    return any(vars(cls).get(DECLARATION) is declaration for cls in classes)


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
            run.end()
            # It failed, or a hook turned it away, before it could take its reservation over.
            if not run.lease and state != states.RETRY and not (run.begun and state == "IGNORED"):
                unique.end(sender, run.request, wait=False)
        finally:
            _runs.set(_runs.get()[:-1])
