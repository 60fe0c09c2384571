"""Tasks, through real workers."""

import random
import signal
import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import median

import psutil
from sqlalchemy import make_url

from tests.support.deployment import Deployment
from tests.support.servers import RabbitMQ

from . import contenders
from .app import IGNORED, NAMES, OURS, UNLOCKED
from .timing import new_tag, show

SKIPPED = "celery-dblock, skipped"


@contextmanager
def _worker(bench, url, concurrency, results=True, pool="prefork"):
    bench.redis.flush()
    contenders.create_tables(url)
    backend = bench.redis.url if results else None
    with Deployment(
        bench.new_folder(), url, bench.redis.url, backend, "benchmarks.app:build"
    ) as setup:
        setup.start(concurrency=concurrency, pool=pool, loglevel="WARNING")
        yield setup


def _drain(setup, name, count):
    """Fills the queue while the worker is stopped, so that sending is not timed."""
    worker, journal = setup.workers[0], setup.journal
    done = journal.count("slot")
    worker.signal_main(signal.SIGSTOP)
    for _ in range(count):
        if name == SKIPPED:
            setup.app.tasks[OURS].delay("held")
        else:
            setup.app.tasks[name].delay(new_tag())
    worker.signal_main(signal.SIGCONT)
    while journal.count("slot") < done + count:
        assert worker.ready()
        time.sleep(0.2)  # seldom, to leave the cores to the worker
    slots = journal.events("slot")[done:]
    assert {slot.state for slot in slots} == {
        "IGNORED" if name in (SKIPPED, IGNORED) else "SUCCESS"
    }, name
    return slots


def _rounds(setup, measure, rounds, count, names=NAMES):
    """Each contender's median over the rounds. The first round only warms up."""
    samples, order, dice = defaultdict(list), names, random.Random(0)
    # As a task, so that a skip has to ask the result backend whether the holder has finished.
    setup.locker._acquirer.current_task = lambda: ("the holder's id", OURS)
    with setup.locker.hold("held"):
        for number in range(rounds + 1):
            for name in dice.sample(order, len(order)):
                slots = _drain(setup, name, count if number else 40)
                samples[name] += [measure(slots)] if number else []
    return {name: median(samples[name]) for name in order}


def slot_time(bench):
    columns = {}
    for label, url in bench.near_and_far():
        with _worker(bench, url, 1) as setup:
            times = _rounds(setup, lambda slots: median(s.at - s.began for s in slots), 7, 80)
        added = {name: times[name] - times[UNLOCKED] for name in NAMES[1:]}
        columns[f"{label}, ms"] = [seconds * 1000 for seconds in added.values()]
        columns[f"{label}, over ShedLock's"] = [
            s / added["ShedLock's protocol"] for s in added.values()
        ]
    rows = zip(NAMES[1:], *columns.values(), strict=True)
    show("Time that locking adds to a worker slot", ["", *columns], rows)


def throughput(bench):
    def rate(slots):
        return len(slots) / (slots[-1].at - slots[0].began)

    columns = {}
    with bench.delayed(bench.mysql.new_database()) as far:
        for label, url, results in (
            ("results stored", bench.mysql.new_database(), True),
            ("no result backend", bench.mysql.new_database(), False),
            ("results stored, +1 ms", far, True),
        ):
            with _worker(bench, url, 4, results) as setup:
                columns[label] = _rounds(setup, rate, 5, 400, [*NAMES, SKIPPED, IGNORED])
    rows = [["no lock, tasks a second", *(round(rates[UNLOCKED]) for rates in columns.values())]]
    for name in [*NAMES[1:], SKIPPED, IGNORED]:
        rows.append([name, *(rates[name] / rates[UNLOCKED] for rates in columns.values())])
    show("Throughput of no-op tasks, over unlocked ones", ["", *columns], rows)
    rates = columns["results stored"]
    bench.chart["No-op tasks: throughput over unlocked (more is better)"] = {
        name: rates[name] / rates[UNLOCKED] for name in NAMES[1:]
    }


def endurance(bench):
    url = bench.mysql.new_database()
    database, rows = make_url(url).database, []
    with _worker(bench, url, 4, results=False) as setup:
        worker = setup.workers[0]
        (keeper,) = worker.keepers()
        for done in range(10_000, 100_001, 10_000):
            _drain(setup, OURS, 10_000)
            if done in (10_000, 50_000, 100_000):
                ((table, connections),) = bench.mysql.admin(
                    f"SELECT (SELECT COUNT(*) FROM {database}.celery_dblock), COUNT(*) "
                    f"FROM information_schema.processlist WHERE user = '{database}'"
                )
                child = max(child.memory_info().rss for child in worker.pool_children())
                rows.append(
                    [done, keeper.memory_info().rss / 2**20, child / 2**20, table, connections]
                )
        idle = psutil.Process(keeper.pid).cpu_percent(interval=20)
    columns = ["tasks", "keeper, MB", "pool child, MB", "rows", "connections"]
    show("One worker, with no beat", columns, rows)
    print(f"\nThe keeper, idle afterwards: {idle}% of a core")


def queue(bench):
    rows = []
    with RabbitMQ() as rabbitmq, bench.delayed(bench.mysql.new_database()) as far:
        for label, broker, url, count in (
            *(("Redis", bench.redis, None, count) for count in (200, 2000)),
            *(("RabbitMQ", rabbitmq, None, count) for count in (200, 2000)),
            ("Redis, +1 ms to MySQL", bench.redis, far, 200),
        ):
            rows.append(
                [
                    label,
                    count,
                    *_drain_line(bench, broker, url or bench.mysql.new_database(), count),
                ]
            )
    columns = ["", "waiters", "lock in use", "messages a task", "another tag's task, median ms"]
    show('on_conflict="queue", with tasks of 50 ms on two workers', columns, rows)


def _drain_line(bench, broker, url, count):
    tasks = {"job": {"lock": {"on_conflict": "queue"}}}
    with Deployment(bench.new_folder(), url, broker.url, None, tasks=tasks) as setup:
        setup.start(2)
        job, journal, delays = setup.app.tasks["job"], setup.journal, []
        for _ in range(count):
            job.delay(seconds=0.05)
        while len(journal.events("end", key="k")) < count:
            sent_at = time.monotonic()
            job.delay(key=(key := new_tag()))
            time.sleep(1)
            delays.append(journal.wait("start", key=key).at - sent_at)
        starts, ends = journal.events("start", key="k"), journal.events("end", key="k")
        busy = sum(end.at for end in ends) - sum(start.at for start in starts)
        messages = sum(worker.logs().count("] received") for worker in setup.workers) - len(delays)
    return busy / (ends[-1].at - starts[0].at), messages / count, median(delays) * 1000
