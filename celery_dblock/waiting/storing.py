"""Turns a message into a waiter, and folds the triggers that it makes needless."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..db import waiters
from ..db.lanes import FIRST, SUPERSEDED, NewWaiter, Waiter
from ..db.records import Lock, as_microseconds
from ..db.store import Store
from ..errors import ConfigurationError
from .broker import Broker
from .headers import Header, seconds_until
from .messages import MAX_SIZE, Envelope, stamp_keys

# "unique" is a coalesced trigger that a sender stored, and whose id a later one may take over.
FOLDING = ("coalesce", "unique", "replace")


class Terms(NamedTuple):
    """What a task waits for, and how."""

    locks: tuple[Lock, ...]
    policy: str = "queue"
    delay: float = 0
    longest_delay: float = 0  # from the first of the triggers that it stands for
    resumes: bool = False
    waits_for_itself: bool = False  # which must hold up nobody else


class TooLarge(ConfigurationError):
    pass


def new_waiter(
    app: Any, broker: Broker, envelope: Envelope, queue: str, about: Any, terms: Terms
) -> NewWaiter:
    """``about`` has the task's ``id``, ``task``, ``expires`` and ``stamps``, as its headers do."""
    header, message = Header.read(envelope.headers), envelope.pack()
    if len(message) > MAX_SIZE:
        raise TooLarge(f"a waiter may have {MAX_SIZE:,} bytes, and this one has {len(message):,}")
    priority = None if terms.policy == "ordered" else envelope.properties.get("priority")
    goes_first = header.goes_first or terms.policy == "replace"
    kind = "coalesce" if terms.policy == "unique" else terms.policy
    is_folding, expires = terms.policy in FOLDING, about.get("expires")
    return NewWaiter(
        header.attempt,
        terms.locks,
        terms.policy,
        header.attempt if terms.waits_for_itself else kind,
        broker.name,
        queue,
        str(about["id"]),
        about["task"],
        stamp_keys(about.get("stamps")),
        FIRST if goes_first else broker.rank(queue, priority),
        header.sent_at or None,
        as_microseconds(terms.delay),
        as_microseconds(seconds_until(app, expires)) if expires else None,
        message,
        terms.resumes,
        header.series(about["task"], terms.locks) if is_folding else "",
    )


def store_all(store: Store, arrivals: Sequence[tuple[NewWaiter, Terms]]) -> bool:
    """Returns whether any older trigger was folded."""
    waiters.add(store, [new for new, _ in arrivals])
    lanes = {
        new.lane(new.locks[0]): (new._replace(message=b""), terms)
        for new, terms in arrivals
        if terms.policy in FOLDING
    }
    return any([_fold(store, new, terms) for new, terms in lanes.values()])  # noqa: C419


def _fold(store: Store, new: NewWaiter, terms: Terms) -> bool:
    """Every process ranks the triggers alike, so no two can each drop the other's survivor."""
    triggers = sorted(waiters.alike(store, new), key=lambda w: (w.sent_at, w.attempt), reverse=True)
    if len(triggers) < 2:
        return False
    newest, needless, ends_at = triggers[0], [], triggers[0].ends_at
    for older in triggers[1:]:
        if older.ends_at <= ends_at or terms.policy == "replace":
            needless.append(older)
        ends_at = max(ends_at, older.ends_at)
    _take_their_place(store, newest, triggers[1:], terms, len(needless) < len(triggers) - 1)
    absorbed = [w for w in needless if w.task_id == newest.task_id and w.policy == "unique"]
    waiters.remove(store, [waiter.attempt for waiter in absorbed])
    waiters.end(store, [w.attempt for w in needless if w not in absorbed], SUPERSEDED)
    return True


def _take_their_place(
    store: Store, newest: Waiter, older: list[Waiter], terms: Terms, some_remain: bool
) -> None:
    since = min(newest.since, min(waiter.since for waiter in older) - some_remain)
    due_at = min(newest.due_at, since + as_microseconds(terms.longest_delay))
    waiters.reschedule(store, newest.attempt, since=since, due_at=due_at)
