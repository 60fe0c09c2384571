"""``task.lock_status()``: what is running or waiting under a call's tags."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ..db import backlog, keys
from ..db.records import FOR_MESSAGE, LockInfo, as_datetime
from ..db.store import Store
from ..errors import ConfigurationError
from . import unique
from .apps import acquirer_of
from .spec import spec_of


@dataclass(frozen=True, slots=True)
class LockStatus:
    """The state of a call's tags, whichever task or ``Locker`` uses them."""

    running: list[LockInfo]  # one for each tag and holder; never a reservation or a cooldown
    waiting: int
    queued_id: str | None  # the ``unique`` copy, or the successor to which a chain passed the tag
    cooldown_until: datetime | None

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self.queued_id or self.cooldown_until)


def lock_status(task: Any, /, *args: Any, **kwargs: Any) -> LockStatus:
    """The state of the tags that a call with these arguments would lock."""
    spec, call = spec_of(task), acquirer_of(task.app).manager.call
    locks, options = spec.locks(task, args, kwargs), spec.options
    # A tag that it only shares is shared by unrelated calls, so its other tags speak for it.
    own = [lock for lock in locks if not lock.shared] or locks
    telling = {lock.digest for lock in own}

    # Rows are read in the order in which a task passes through them, so that none is missed.
    queued, waiting, folded_id = [], 0, None
    if options.unique and not options.folds:
        queued = call(Store.read, [unique.lock_of(task.name, locks).key])
    with suppress(ConfigurationError):  # without the waiters' table, nobody waits in it
        waiting = call(backlog.count, own)
    holders = [
        row
        for row in call(Store.holders, [lock.digest for lock in locks])
        if keys.kind_of(row.key) != keys.SHARE or keys.subject(row.key) in telling
    ]
    running = [row for row in holders if row.running and not row.reserved]
    running_ids = sorted({row.task_id for row in running if row.task_id})
    if waiting and running_ids:
        waiting = max(0, waiting - call(backlog.count_started, own, running_ids))
    if waiting and options.unique and options.folds:
        folded_id = call(backlog.unique_copy, task.name, locks, running_ids)

    sent = (row.task_id for row in queued + holders if row.running and FOR_MESSAGE in row.owner)
    cooled_at = max((row.held_until for row in holders if not row.running), default=0)
    return LockStatus(
        [row.info() for row in running],
        waiting,
        folded_id or next(sent, None),
        as_datetime(cooled_at) if cooled_at else None,
    )
