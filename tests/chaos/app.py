"""The chaos run's tasks: one for each way of handling duplicates."""

import ctypes
import os
import time

from celery import Celery
from sqlalchemy import create_engine, text

from celery_dblock import current_lease, single_instance
from celery_dblock.db import keys
from tests.support.journal import Journal

TTL = 6
LOCKS = {
    "skip": {},
    "queue": {"on_conflict": "queue"},
    "coalesce": {"on_conflict": "coalesce"},
    "limit": {"limit": 2, "on_conflict": "queue"},
    "min_hold": {"min_hold": 0.2},
    "unique": {"unique": True},
}
SCHEMA = (
    "CREATE TABLE counters (tag VARCHAR(40) PRIMARY KEY, n INTEGER NOT NULL)",
    "CREATE TABLE increments (id SERIAL, tag VARCHAR(40) NOT NULL)",
)


def build(plan):
    app = Celery("chaos", set_as_current=False)
    app.conf.update(plan["conf"])
    journal = Journal(plan["folder"])
    # Not through the worker's proxy: a holder that is cut off from its lock can still write.
    engine = create_engine(plan["counters_url"], pool_size=8, pool_pre_ping=True)
    worker = os.environ.get("CHAOS_WORKER")
    if plan["broken"] and worker:
        digest = keys.digest
        keys.digest = lambda tag: digest(tag + worker)  # each worker locks a row of its own

    def increment(self, number, seconds, holds_gil=False):
        lease = current_lease()
        section = {"tag": lease.tag, "token": lease.token, "worker": worker}
        journal.write("start", id=self.request.id, **section)
        with engine.begin() as connection:
            tag = {"tag": lease.tag}
            n = connection.scalar(text("SELECT n FROM counters WHERE tag = :tag"), tag)
            if holds_gil:
                ctypes.PyDLL(None).sleep(int(seconds))
            else:
                for _ in range(max(1, round(seconds / 0.05))):
                    time.sleep(min(seconds, 0.05))
                    journal.write("work", **section)
            if self.name != "limit":  # whose holders do run at once
                connection.execute(text(f"UPDATE counters SET n = {n + 1} WHERE tag = :tag"), tag)
                connection.execute(text("INSERT INTO increments (tag) VALUES (:tag)"), tag)
            lease.fence(connection)
        journal.write("work", **section)

    for name, lock in LOCKS.items():
        locked = single_instance(tag=name + ":{number}", ttl=TTL, **lock)(increment)
        app.task(name=name, bind=True, shared=False, acks_late=True, reject_on_worker_lost=True)(
            locked
        )
    return app
