"""Waiters and flow control, through real workers."""

import time
from contextlib import ExitStack
from functools import partial
from statistics import median

from celery import Celery

from celery_dblock import Locker, Tag, single_instance
from tests.support import releases
from tests.support.deployment import Deployment
from tests.support.waiting import wait_until

from .timing import cycle, medians, new_tag, show, show_ratios

QUEUE = {"job": {"lock": {"on_conflict": "queue"}}}
_MEASURED = 200
_STORED = "celery-dblock, all stored first"


def _deploy(bench, builder="tests.support.jobs:build", **start):
    bench.redis.flush()
    url = bench.mysql.new_database()
    setup = Deployment(bench.new_folder(), url, bench.redis.url, None, builder, tasks=QUEUE)
    setup.start(2, loglevel="WARNING", **start)
    return setup


def _in_use(setup, name, count, seconds, is_stored=False):
    """The share of time that the lock is in use, over 200 tasks, and the runs that each cost."""
    journal, task = setup.journal, setup.app.tasks[name]
    with ExitStack() as held:
        if is_stored:
            held.enter_context(setup.locker.hold("job:k"))
        for _ in range(count):
            task.delay(seconds=seconds)
        if is_stored:
            wait_until(lambda: time.sleep(0.5) or journal.count("arrived") >= count, 600)
    while journal.count("end") < _MEASURED:
        time.sleep(0.5)  # seldom, to leave the cores to the workers
    starts, ends = (journal.events(kind)[:_MEASURED] for kind in ("start", "end"))
    busy = sum(end.at for end in ends) - sum(start.at for start in starts)
    runs = journal.count("arrived") / count if count == _MEASURED else "-"
    return busy / (ends[-1].at - starts[0].at), runs


def queue(bench):
    old, rows = releases.unpack(releases.FORMAT_1, bench.new_folder()), []
    contenders = {
        "celery-dblock": ("job", False, {}),
        _STORED: ("job", True, {}),
        "release 0.1.1": ("job", False, old),
        "retry around a Redis lock": ("recipe", False, {"builder": "benchmarks.waiting_app:build"}),
    }
    for seconds in (0.05, 0.01):
        results = {name: [] for name in contenders}
        for _ in range(3):
            for name, (task, is_stored, options) in contenders.items():
                with _deploy(bench, **options) as setup:
                    results[name].append(_in_use(setup, task, _MEASURED, seconds, is_stored))
        for name, samples in results.items():
            rows.append(
                [name, round(seconds * 1000), _MEASURED, *map(median, zip(*samples, strict=True))]
            )
    with _deploy(bench) as setup:
        rows.append([_STORED, 50, 20_000, *_in_use(setup, "job", 20_000, 0.05, True)])
    columns = ["", "task, ms", "waiters", "lock in use", "trips to the pool a task"]
    show("One tag, on two workers with two children each", columns, rows)


def many_waiters(bench):
    """What a waiter costs to store and to leave waiting, as their number grows."""
    rows = []
    with _deploy(bench) as setup, setup.locker.hold("job:k"):
        job, journal, worker = setup.app.tasks["job"], setup.journal, setup.workers[0]
        for total in (1000, 10_000, 100_000):
            began, before = time.monotonic(), journal.count("arrived")
            for _ in range(total - before):
                job.delay()
            wait_until(lambda: time.sleep(0.2) or journal.count("arrived") >= total, 1200)  # noqa: B023
            each = (time.monotonic() - began) / (total - before)
            time.sleep(2)
            counters = [bench.mysql.status(name) for name in ("Questions", "Innodb_rows_read")]
            time.sleep(10)
            now = [bench.mysql.status(name) for name in ("Questions", "Innodb_rows_read")]
            rates = [(late - early) / 10 / 2 for early, late in zip(counters, now, strict=True)]
            rows.append([total, each * 1000, *rates, worker.family()[0].memory_info().rss / 2**20])
    columns = ["waiters", "to send and store one, ms", "statements a second for each worker"]
    show("Waiters behind a holder", [*columns, "rows read, likewise", "worker, MB"], rows)


def many_tags(bench):
    """Waiters on many tags, and large ones, from the moment that their tags come free."""
    rows = []
    for label, count, payload in (
        ("100 tags", 100, None),
        ("10,000 tags", 10_000, None),
        ("100 tags, 1 MB each", 100, "x" * 10**6),
    ):
        with _deploy(bench) as setup:
            keys = [str(number) for number in range(count)]
            leases = [
                setup.locker.try_acquire(
                    [f"job:{key}" for key in keys[start : start + 100]], ttl=600
                )
                for start in range(0, count, 100)
            ]
            for key in keys:
                setup.app.tasks["job"].delay(payload, key=key)
            wait_until(lambda: time.sleep(1) or len(setup.locker.waiters()) == count, 600)  # noqa: B023
            for lease in leases:
                lease.release()
            while setup.journal.count("end") < count:
                time.sleep(0.2)
            starts = setup.journal.events("start")
            rows.append([label, (starts[-1].at - starts[0].at) / count * 1000])
    show("No-op waiters whose tags come free", ["", "ms a waiter"], rows)


def flow_control(bench):
    url = bench.mysql.new_database()
    locker, sharer = Locker(url, ttl=3600), Tag("index", shared=True)
    sharers = [locker.try_acquire(sharer) for _ in range(999)]

    def several(count):
        return cycle(lambda tag: locker.hold([f"{tag}:{number}" for number in range(count)]))

    actions = {"one tag": cycle(locker.hold), "2 tags": several(2), "100 tags": several(100)}
    actions["the only sharer"] = cycle(lambda tag: locker.hold(Tag(tag, shared=True)))
    actions["the 1,000th sharer"] = cycle(locker.hold, sharer)
    show_ratios("Locker.hold, over one tag", medians(actions, rounds=8, each=10))
    for lease in sharers:
        lease.release()

    app = Celery(broker=bench.redis.url, set_as_current=False)
    app.conf.dblock_url = url
    options = {"locked": {}, "ordered": {"ordered": True}, "debounce": {"debounce": 60}}
    options["debounce and unique"] = {"debounce": 60, "unique": True}
    tasks = {"unlocked": app.task(name="unlocked", shared=False)(_no_op)}
    for name, given in options.items():
        tasks[name] = app.task(name=name, shared=False)(single_instance(**given)(_no_op))
    sends = {name: partial(task.delay, new_tag()) for name, task in tasks.items()}
    show_ratios("delay(), over an unlocked task's", medians(sends, rounds=10))
    bench.redis.flush()


def _no_op(key):
    pass
