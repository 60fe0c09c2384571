"""The app that worker tests run. A plan, the same in the test and its workers, names its tasks."""

import ctypes
import math
import signal
import time

from celery import Celery, Task
from celery.exceptions import Ignore, Reject

from celery_dblock import LeaseLost, SingleInstanceTask, current_lease, get_locker, single_instance

from .journal import Journal


def build(plan):
    app = Celery("jobs", set_as_current=False)
    app.conf.update(plan["conf"])
    journal = Journal(plan["folder"])

    def job(self, previous=None, key="k", gate=None, seconds=0, how="sleep", then=None):
        about = {"id": self.request.id, "task": self.name, "key": key}
        lease = current_lease()
        priority = (self.request.delivery_info or {}).get("priority")
        seen = {"retries": self.request.retries, "argsrepr": self.request.get("argsrepr")}
        seen |= {"n": previous if isinstance(previous, int) else None}
        seen |= {name: self.request.get(name) for name in ("stamps", "traceparent", "compression")}
        journal.write("start", token=lease.token, priority=priority, **seen, **about)
        journal.write("clock", wall_clock=time.time())
        try:
            if then == "send":
                self.delay(key=key)
            give_up_at = time.monotonic() + 200
            while gate and not journal.is_open(gate) and time.monotonic() < give_up_at:
                time.sleep(0.01)
            if seconds:
                SPENDERS[how](seconds, journal)
        except LeaseLost:
            journal.write("stopped", **about)
            raise
        finally:
            journal.write("end", lost=lease.lost, **about)
        if then in ENDINGS and not self.request.retries:
            return ENDINGS[then](self, key)
        return key

    for name, options in plan["tasks"].items():
        options = dict(options)
        lock = {"tag": "job:{key}", **options.pop("lock", {})}
        hooks = _hooks(journal, options.pop("linger", 0), options.pop("broken_hook", None))
        if options.pop("autoretry", False):
            options.update(autoretry_for=(Exception,), default_retry_delay=0.1, max_retries=200)
        if options.pop("base_class", False):
            options.update({f"lock_{option}": value for option, value in lock.items()})
            base, body = type("Base", (hooks, SingleInstanceTask), {}), job
        else:
            base, body = hooks, single_instance(**lock)(job)
        app.task(name=name, bind=True, base=base, shared=False, **options)(body)

    @app.task(name="plain", shared=False)
    def plain(value=None):
        return value

    @app.task(name="note", shared=False)
    def note(*_):
        journal.write("note")

    @app.task(name="pauses", shared=False)
    def pauses(tag):
        get_locker(app).try_acquire(tag, ttl=600, renew=False)

    @app.task(name="naps", shared=False)
    def naps(seconds):
        journal.write("nap")
        time.sleep(seconds)

    @app.task(name="holds", shared=False)
    def holds(tag, gate):
        with get_locker(app).hold(tag):
            journal.write("start", key=tag)
            while not journal.is_open(gate):
                time.sleep(0.01)

    return app


def _hooks(journal, linger, broken):
    class Hooks(Task):
        def before_start(self, *_):
            journal.write("arrived")
            if broken == "rejects a waiter" and journal.count("arrived") > 1:
                raise Reject(requeue=False)

        def on_success(self, *_):
            time.sleep(linger)

        def on_retry(self, *_):
            time.sleep(linger)

        def on_failure(self, *_):
            time.sleep(linger)
            if broken == "on_failure":
                raise RuntimeError("on_failure is broken")

        def after_return(self, *_):  # without super(), as users write it
            if broken == "after_return":
                raise RuntimeError("after_return is broken")
            if broken == "report":
                journal.write("after_return", held=len(get_locker(self.app).locks()))

    return Hooks


def _spin(seconds, _journal):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def _nap(seconds, _journal):
    for _ in range(int(seconds * 50)):
        time.sleep(0.02)


def _keep_the_gil(seconds, _journal):
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:  # any signal ends C's sleep early
        ctypes.PyDLL(None).sleep(math.ceil(left))


def _swallow(seconds, journal):
    while True:
        try:
            return _nap(seconds, journal)
        except LeaseLost:
            journal.write("swallowed")


def _ignore_sigterm(seconds, _journal):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(seconds)


SPENDERS = {
    "deaf": _ignore_sigterm,
    "sleep": lambda seconds, _: time.sleep(seconds),
    "nap": _nap,
    "spin": _spin,
    "gil": _keep_the_gil,
    "swallow": _swallow,
}


def _raiser(make_error):
    def ending(_task, _key):
        raise make_error()

    return ending


ENDINGS = {
    "fail": _raiser(lambda: KeyError("as planned")),
    "ignore": _raiser(Ignore),
    "reject": _raiser(lambda: Reject(requeue=False)),
    "exit": _raiser(SystemExit),
    "retry": lambda task, key: task.retry(countdown=0),
    "retry later": lambda task, key: task.retry(countdown=2),
    "retry and return": lambda task, key: task.retry(countdown=0, throw=False) and key,
    "replace": lambda task, key: task.replace(task.si(key=key)),
    "unserializable": lambda task, key: object(),
    "call": lambda task, key: task(key=key),
}
