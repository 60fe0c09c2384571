"""The chaos run's tasks, one for each option. They write all that befalls them to the journal."""

import ctypes
import json
import os
import shlex
import subprocess
import sys
import time
from uuid import uuid4

from celery import Celery, signals
from celery.exceptions import Retry
from sqlalchemy import create_engine, text

from celery_dblock import Tag, current_lease, single_instance
from celery_dblock.tasks import duplicates
from tests.support.journal import Journal

TTL = 6
UNIQUE_TTL = 20
QUEUE = {"on_conflict": "queue"}
OPTIONS = {
    "skip": {},
    "queue": QUEUE,
    "coalesce": {"on_conflict": "coalesce"},
    "replace": {"on_conflict": "replace"},
    "limit": QUEUE,
    "min_hold": {"min_hold": 0.2},
    "unique": {"unique": True},
    "unique_coalesce": {"unique": True, "on_conflict": "coalesce"},
    "several": QUEUE,
    "shared": QUEUE,
    "rebuild": QUEUE,
    "ordered": {"ordered": True},
    "debounce": {"debounce": 0.2, "debounce_max": 1},
    "chain": {**QUEUE, "scope": "chain"},
}
SKIPPING = ("skip", "min_hold", "unique")
TRIGGERS = ("coalesce", "replace", "unique_coalesce", "debounce")
# Each as (template, limit, shared). Any other task has one plain tag, named after it.
_TAGS = {
    "limit": [("limit:{number}", 2, False)],
    "several": [("account:{number}", 1, False), ("account:{other}", 1, False)],
    "shared": [("index:{number}", 1, True), ("document:{number}.{other}", 1, False)],
    "rebuild": [("index:{number}", 1, False)],
}
# What a broken deployment declares instead, unknown to the checker.
_PLANTED = {
    "queue": {"tag": Tag("queue:{number}", limit=2)},
    "limit": {"tag": Tag("limit:{number}", limit=3)},
    "rebuild": {"tag": Tag("index:{number}", shared=True)},
    "coalesce": {"on_conflict": "skip"},
    "chain": {"scope": "run"},
}
_SUBPROCESS = """
import os, sys, time
journal = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
for _ in range(int(float(sys.argv[3]) / 0.05)):
    os.write(journal, f'{sys.argv[2][:-1]}, "at": {time.monotonic()}}}\\n'.encode())
    time.sleep(0.05)
"""


def tags_of(name):
    return _TAGS.get(name, [(name + ":{number}", 1, False)])


def build(plan):
    app = Celery("chaos", set_as_current=False)
    app.conf.update(plan["conf"])
    journal = Journal(plan["folder"])
    # Not through the worker's proxy: a holder that is cut off from its lock can still write.
    engine = create_engine(plan["counters_url"], pool_size=8, pool_pre_ping=True)
    if worker := os.environ.get("CHAOS_WORKER"):
        _watch(journal, worker)

    def work(run, seconds=0, gate=None, holds_gil=False, spawns=False):
        while gate and not journal.is_open(gate):
            time.sleep(0.01)
        if holds_gil:
            ctypes.PyDLL(None).sleep(int(seconds))
        elif spawns and os.environ["CHAOS_POOL"] == "prefork":  # others may leave it running
            line = json.dumps({"kind": "work", "run": run})
            words = [sys.executable, "-ISc", _SUBPROCESS, f"{plan['folder']}/journal", line]
            subprocess.run(f"{shlex.join(words)} {seconds} | cat", shell=True, check=True)
        else:
            for _ in range(max(1, round(seconds / 0.05))):
                time.sleep(min(seconds, 0.05))
                journal.write("work", run=run)

    def increment(self, n, number, other, retries=0, next_id=None, **how):
        lease, about = current_lease(), _about(self, worker)
        wanted = [(t.format(number=number, other=other), *rest) for t, *rest in tags_of(self.name)]
        locks = [(tag, lease.tokens[tag], *rest) for tag, *rest in wanted]
        own = [{"tag": tag} for tag, limit, shared in wanted if limit == 1 and not shared]
        with engine.begin() as connection:
            for row in own:
                value = connection.scalar(text("SELECT n FROM counters WHERE tag = :tag"), row)
                row["n"] = (value or 0) + 1
            journal.write("start", locks=locks, entered=self.request.chaos_entered, **about)
            work(about["run"], **how)
            if own:
                upsert = "INSERT INTO counters VALUES (:tag, :n) ON DUPLICATE KEY UPDATE n = :n"
                for row in own:
                    connection.execute(text(upsert), row)
                    connection.execute(text("INSERT INTO increments (tag) VALUES (:tag)"), row)
            lease.fence(connection)
        journal.write("work", run=about["run"])
        if self.request.retries < retries:
            before = time.monotonic()
            try:
                self.retry(countdown=0.05)
            except Retry:
                journal.write("sent", **{**about, "retries": about["retries"] + 1}, before=before)
                raise

    for name, options in OPTIONS.items():
        tags = [Tag(tag, limit=limit, shared=shared) for tag, limit, shared in tags_of(name)]
        planted = _PLANTED.get(name, {}) if plan["broken"] else {}
        locked = single_instance(ttl=TTL, **{"tag": tags, **options, **planted})(increment)
        late = {"acks_late": plan["acks_late"], "reject_on_worker_lost": plan["acks_late"]}
        app.task(name=name, bind=True, shared=False, **late)(locked)
    return app


def _about(task, worker):
    request = task.request
    n, number, _ = request.args
    attempt = {"task": task.name, "id": request.id, "retries": request.retries}
    return {**attempt, "n": n, "number": number, "run": request.chaos_run, "worker": worker}


def _watch(journal, worker):
    """With no help from a result backend, which half of the configurations lack."""
    remember_start = duplicates.remember_start

    def begun(manager, task, delivery):
        """From this call on, an early acknowledgement may be sent. No signal comes so soon."""
        journal.write("begun", was_waiter=bool(delivery.reservation), **_about(task, worker))
        remember_start(manager, task, delivery)

    duplicates.remember_start = begun

    @signals.task_received.connect(weak=False)
    def received(request, **_):
        retries = request.request_dict["retries"]
        journal.write("received", id=request.id, retries=retries, worker=worker)

    @signals.before_task_publish.connect(weak=False)
    def publishing(headers, **_):
        journal.write("publishing", id=headers["id"], retries=headers["retries"], worker=worker)

    @signals.task_prerun.connect(weak=False)
    def entered(task, **_):
        task.request.chaos_run, task.request.chaos_entered = uuid4().hex[:12], time.monotonic()

    @signals.task_success.connect(weak=False)
    def succeeded(sender, **_):
        """Celery has sent the next link, and stored the result."""
        about, request = _about(sender, worker), sender.request
        journal.write("succeeded", **about)
        if next_id := request.kwargs.get("next_id"):
            link = {**about, "id": next_id, "retries": 0}
            journal.write("sent", **link, before=request.chaos_entered)

    @signals.task_postrun.connect(weak=False)
    def ended(task, state, retval, **_):
        journal.write("ended", state=state, outcome=type(retval).__name__, **_about(task, worker))
