"""Fills the tables much faster than workers would."""

import time

from sqlalchemy import create_engine, insert

from celery_dblock import Locker, metadata
from celery_dblock.db import keys, waiters
from celery_dblock.db.lanes import NewWaiter
from celery_dblock.db.store import batches
from celery_dblock.locks.tags import locks_on


def fill(url, count, live=False, prefix="old"):
    engine = create_engine(url)
    metadata.create_all(engine)
    then = int((time.time() - 100) * 1e6)
    common = {"owner": "0" * 32 if live else "", "host": "host-1", "pid": 1, "ttl": 60_000_000}
    common |= {"task_id": "4fc1f3b0-6c37-4d0b-a6a1-3f1f4b0c9a11", "task_name": "shop.settle"}
    common |= {"token": then, "finishing": 0, "acquired_at": then, "held_until": then}
    common["ttl"] *= live
    common["expires_at"] = then + (10**10 if live else 0)
    tags = (f"{prefix}:{number}" for number in range(count))
    keyed = sorted((keys.make(tag, keys.LOCK, 0), tag) for tag in tags)
    for start in range(0, count, 20_000):
        rows = [{"lock_key": k, "tag": tag, **common} for k, tag in keyed[start : start + 20_000]]
        with engine.begin() as connection:
            connection.execute(insert(metadata.tables["celery_dblock"]), rows)
    engine.dispose()


def new_waiter(task_id, tags=("a",), **details):
    usual = {"policy": "queue", "kind": "queue", "broker": "broker", "queue": "celery"}
    usual |= {"task_name": "job", "stamps": (), "priority": 0, "sent_at": time.monotonic_ns()}
    usual |= {"due_in": 0, "ends_in": None, "message": b"{}"}
    attempt = keys.digest(task_id)
    return NewWaiter(attempt, locks_on(list(tags)), task_id=task_id, **usual | details)


def fill_waiters(url, count, tags=1, **details):
    call = Locker(url)._acquirer.manager.call
    for numbers in batches(range(count), 500):
        call(waiters.add, [new_waiter(str(n), [f"tag {n % tags}"], **details) for n in numbers])
