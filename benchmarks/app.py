"""No-op tasks under each contender's lock. Each notes when it had its worker slot."""

import time
from functools import cache

from celery import Celery
from celery.app import trace
from celery.exceptions import Ignore
from celery_once import QueueOnce
from celery_singleton import Singleton

from celery_dblock import single_instance
from tests.support.journal import Journal

from . import contenders

UNLOCKED, OURS = "no lock", "celery-dblock"
IGNORED = "no lock, raises Ignore"
NAMES = [UNLOCKED, "one bare commit", OURS, *contenders.ROW_LOCKS, "sqlalchemy-dlock"]
NAMES += ["celery-once (Redis)", "celery-singleton (Redis)"]


def build(plan):
    app = Celery("benchmarks", set_as_current=False)
    redis_url = plan["conf"]["broker_url"]
    app.conf.update(plan["conf"], singleton_backend_url=redis_url)
    app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": redis_url}}

    def add(name, body, **options):
        app.task(name=name, shared=False, **options)(body)

    def no_op(tag):
        pass

    def under(make):
        lock = cache(lambda: make(plan["conf"]["dblock_url"]))  # in the child, after the fork

        def body(tag):
            with lock()(tag):
                pass

        return body

    def ignore(tag):
        raise Ignore

    add(UNLOCKED, no_op)
    add(IGNORED, ignore)
    add("one bare commit", under(contenders.bare_commit))
    add(OURS, single_instance("{tag}")(no_op))
    for name, make in {
        **contenders.ROW_LOCKS,
        "sqlalchemy-dlock": contenders.sqlalchemy_dlock,
    }.items():
        add(name, under(make))
    add("celery-once (Redis)", no_op, base=QueueOnce)
    add("celery-singleton (Redis)", no_op, base=Singleton)
    _time_slots(Journal(plan["folder"]))
    return app


def _time_slots(journal):
    """Around all that a pool child does for a task, hooks and signals included."""
    build_tracer = getattr(trace.build_tracer, "original", trace.build_tracer)

    def build_timed(*args, **kwargs):
        tracer = build_tracer(*args, **kwargs)

        def timed(*args, **kwargs):
            began = time.monotonic()
            outcome = tracer(*args, **kwargs)
            state = outcome.info.state if outcome.info else "SUCCESS"
            journal.write("slot", began=began, state=state)
            return outcome

        return timed

    build_timed.original = build_tracer
    trace.build_tracer = build_timed
