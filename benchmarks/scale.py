"""Large tables and large arguments, the command line, and import time."""

import multiprocessing
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

from celery import Celery
from kombu.utils.json import dumps

from celery_dblock import Locker, single_instance
from celery_dblock.tasks.spec import spec_of
from tests.support.rows import fill

from .timing import medians, new_tag, show, timed


def _purge(url):
    locker = Locker(url)
    locker.try_acquire("warm").release()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = timed(locker.purge)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def large_table(bench):
    rows = []
    for count in (100_000, 1_000_000):
        empty, full = bench.mysql.new_database(), bench.mysql.new_database()
        fill(full, count)
        takes = {url: partial(_take, Locker(url)) for url in (empty, full)}
        with multiprocessing.get_context("spawn").Pool(1) as process:
            process.apply(_purge, [empty])
            before = medians(takes, rounds=8)
            purging, during = process.apply_async(_purge, [full]), []
            while not purging.ready():
                during.append(medians(takes, rounds=1))
            seconds, megabytes = purging.get()
        full_during, empty_during = (
            median(times[url] for times in during) for url in (full, empty)
        )
        rows.append(
            [
                *(f"{count:,}", before[full] / before[empty]),
                *(full_during / empty_during, full_during / before[empty], seconds, megabytes),
            ]
        )
    columns = ["rows", "take, no purge", "take during the purge", "the same, over an idle server"]
    show("Takes over those on an empty table", [*columns, "purge, s", "purge's growth, MB"], rows)


def _take(locker):
    assert locker.try_acquire(new_tag(), renew=False)


def _no_op(key):
    pass


def sending(bench):
    rows = []
    for label, url in bench.near_and_far():
        app = Celery(broker=bench.redis.url, backend=bench.redis.url, set_as_current=False)
        app.conf.dblock_url = url
        task = partial(app.task, shared=False, ignore_result=True)
        plain = task(name="plain")(_no_op)
        locked = task(name="locked")(single_instance("{key}")(_no_op))
        unique = task(name="unique")(single_instance("{key}", unique=True)(_no_op))
        sends = {t.name: lambda t=t: t.delay(new_tag()) for t in (plain, locked, unique)}
        base, *others = medians(sends | {"again": partial(unique.delay, "a")}, rounds=10).values()
        rows.append([label, *(other / base for other in others)])
    bench.redis.flush()
    show("delay(), over an unlocked task's", ["", "locked", "unique", "unique, duplicate"], rows)


def include_args(_bench):
    app = Celery(set_as_current=False)
    task = app.task(shared=False, lazy=False)(single_instance(include_args=True)(_no_op))
    payloads = {
        "three values": {"id": 7, "name": "a", "force": False},
        "1 MB of text": "x" * 10**6,
        "1 MB of records": [{"id": n, "price": n / 7, "name": f"item {n}"} for n in range(16_000)],
    }
    rows = []
    for name, data in payloads.items():
        actions = {1: partial(spec_of(task).locks, task, [data], {}), 2: partial(dumps, [data])}
        digest, encoding = medians(actions, rounds=5, each=3).values()
        rows.append([name, digest * 1000, digest / encoding])
    show("include_args", ["payload", "ms", "over encoding the message"], rows)


def command_line(bench):
    def run(*command):
        return partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)

    small, large = bench.mysql.new_database(), bench.mysql.new_database()
    fill(small, 10, live=True)
    fill(large, 100_000, live=True)
    program = Path(sys.executable).with_name("celery-dblock")
    actions = {
        "import Celery": run(sys.executable, "-c", "from celery import Celery, Task"),
        "import celery_dblock": run(sys.executable, "-c", "import celery_dblock"),
        "check": run(program, "--url", small, "check"),
        "list, 10 locks": run(program, "--url", small, "list"),
        "list, 100,000 locks": run(program, "--url", large, "list"),
        "list --json, 100,000 locks": run(program, "--url", large, "list", "--json"),
    }
    times = medians(actions, rounds=5, each=1)
    rows = [[name, seconds, seconds / times["import Celery"]] for name, seconds in times.items()]
    show("Whole commands", ["", "seconds", "over importing Celery"], rows)
