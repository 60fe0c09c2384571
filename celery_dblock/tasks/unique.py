"""``unique=True``: a reservation row names the task's queued or running copy.

A send that this copy absorbs is stored as a standby. If the copy never finishes, a worker
publishes the standby in its place.
"""

import logging
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from math import inf
from typing import Any

from kombu.utils.functional import LRUCache

from .. import compat
from ..db import keys, waiters
from ..db.lanes import RESEND, NewWaiter
from ..db.records import FOR_MESSAGE, MICROSECONDS, Lock, Row
from ..db.store import Store
from ..errors import DBLockError
from ..locks.lease import Hold
from ..waiting import headers
from .apps import AppAcquirer, acquirer_of
from .succession import has_finished

logger = logging.getLogger("celery_dblock")

_SAME_TIME = 0.25  # two sends for one eta reach the database with different delays
# A revoke is a broadcast, so it may reach the workers only after this process's next send.
revoked: MutableMapping[str, bool] = LRUCache(limit=10_000)
compat.on_revoke_sent(lambda ids: revoked.update(dict.fromkeys(map(str, ids), True)))
# The reservations for which this process has stored a standby that never expires.
_covered: MutableMapping[tuple[str, int], bool] = LRUCache(limit=10_000)


def lock_of(task_name: str, locks: tuple[Lock, ...]) -> Lock:
    """By task too: one task must not be dropped because another shares its tag."""
    first, *others = locks
    detail = keys.digest(task_name, *(lock.key for lock in others))
    return Lock(keys.make(first.tag, keys.UNIQUE, detail), first.tag)


def reserve(
    acquirer: AppAcquirer, task: Any, lock: Lock, task_id: str, due_in: float, expires_in: float
) -> Hold | Row:
    """The reservation, or the row of the copy that absorbs this send."""
    running = compat.running_task()
    sender_id = running.request.id if running else None
    trust = acquirer.settings.unique_ttl
    # A reservation's due time is its expiry less the trust, so only one due now may be cut short.
    ttl = due_in + trust if due_in else max(min(trust, expires_in), 1e-3)
    while True:
        request = acquirer.request(
            *((lock,), ttl, FOR_MESSAGE),
            renew=False,
            task_id=task_id,
            task_name=task.name,
            displaces="own_task" if task_id == sender_id else "nobody",  # a retry inherits it
        )
        outcome = acquirer.acquire(request)
        if isinstance(outcome, Hold):
            return outcome
        (holder,) = outcome
        its_due_in = (holder.expires_at - holder.now) / MICROSECONDS - trust
        is_later = holder.reserved and its_due_in > due_in + (_SAME_TIME if due_in else 0)
        is_over = holder.finishing or holder.task_id == sender_id or holder.task_id in revoked
        if not (is_later or is_over or has_finished(holder, task)):
            return holder
        acquirer.manager.call(Store.evict, [holder])


def stand_by(
    acquirer: AppAcquirer, holder: Row, expires_in: float, make: Callable[[], NewWaiter]
) -> bool:
    """Store an absorbed send, unless one is stored already. False if the holder has just ended."""
    if (holder.key, holder.token) in _covered:
        return True
    attempt = keys.digest(holder.key, holder.task_id, expires_in == inf)
    standby = make()._replace(
        attempt=attempt, ending=RESEND, ends_in=holder.expires_at - holder.now
    )
    call = acquirer.manager.call
    if expires_in < inf:
        call(waiters.remove, [attempt])  # which would expire sooner
    call(waiters.add, [standby._replace(locks=standby.locks[:1])])
    rows = call(Store.read, [holder.key])
    if not any(row.running and row.task_id == holder.task_id and not row.finishing for row in rows):
        call(waiters.remove, [attempt])
        return False
    if expires_in == inf:
        _covered[holder.key, holder.token] = True
    return True


def hold_while_running(acquirer: AppAcquirer, task: Any, request: Any, lock: Hold) -> list[Hold]:
    """From here on the reservation is a lease, and ends with the run however that ends."""
    key = request.get(headers.UNIQUE) or lock_of(task.name, tuple(lock.locks)).key
    setattr(request, headers.UNIQUE, key)
    outcome = acquirer.acquire(
        acquirer.request(
            *((Lock(key, lock.tag),), lock.grant.ttl),
            task_id=str(request.id),
            task_name=task.name,
            displaces="own_task",
        )
    )
    return [outcome] if isinstance(outcome, Hold) else []


def end(task: Any, request: Any) -> None:
    """For a copy that is skipped or fails before its body. The sends it absorbed end with it."""
    if key := request.get(headers.UNIQUE):
        with suppress(DBLockError):
            acquirer_of(task.app).manager.call(Store.end_reservations, [str(request.id)], key)
        drop_standby(task, request)


def drop_standby(task: Any, request: Any) -> None:
    if request.get(headers.UNIQUE):
        acquirer_of(task.app).manager.send(waiters.remove_standbys, [str(request.id)])
