"""Tasks, through real workers."""

import random
import signal
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from statistics import median

import psutil
from sqlalchemy import make_url

from tests.support import releases
from tests.support.deployment import Deployment

from . import contenders
from .app import IGNORED, NAMES, OURS, UNLOCKED
from .timing import new_tag, show

SKIPPED = "celery-dblock, skipped"


@contextmanager
def _worker(bench, url, concurrency, results=True, create_tables=True, **options):
    if create_tables:
        contenders.create_tables(url)
    backend = bench.redis.url if results else None
    with Deployment(
        bench.new_folder(), url, bench.redis.url, backend, "benchmarks.app:build"
    ) as setup:
        setup.start(concurrency=concurrency, loglevel="WARNING", **options)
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


def _rate(slots):
    return len(slots) / (slots[-1].at - slots[0].began)


def throughput(bench):
    columns = {}
    with bench.delayed(bench.mysql.new_database()) as far:
        for label, url, results in (
            ("results stored", bench.mysql.new_database(), True),
            ("no result backend", bench.mysql.new_database(), False),
            ("results stored, +1 ms", far, True),
        ):
            with _worker(bench, url, 4, results) as setup:
                columns[label] = _rounds(setup, _rate, 5, 400, [*NAMES, SKIPPED, IGNORED])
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


def last_release(bench):
    """No-op tasks with distinct tags, on this code and on release 0.1.1."""
    old, columns = releases.unpack(releases.FORMAT_1, bench.new_folder()), {}
    names = [UNLOCKED, OURS, "ShedLock's protocol"]
    for children in (4, 16):
        for label, url in bench.near_and_far():
            contenders.create_tables(url)
            with ExitStack() as stack:
                setups = [
                    stack.enter_context(
                        _worker(bench, url, children, create_tables=False, **options)
                    )
                    for options in ({}, old)
                ]
                rounds = [
                    [_rounds(setup, _rate, 1, 400, names) for setup in setups] for _ in range(5)
                ]
            rates = [
                median(pair[side][name] for pair in rounds)
                for side, name in ((0, UNLOCKED), (0, OURS), (1, OURS), (0, names[2]))
            ]
            columns[f"{children} children, {label}"] = [rate / rates[0] for rate in rates[1:]]
    rows = zip([OURS, "release 0.1.1", names[2]], *columns.values(), strict=True)
    show("Throughput of no-op tasks with results stored, over unlocked ones", ["", *columns], rows)


def killed_child(bench):
    with Deployment(
        bench.new_folder(), bench.mysql.new_database(), bench.redis.url, None, tasks={"job": {}}
    ) as setup:
        setup.start()
        times = []
        for number in range(1, 11):
            setup.app.tasks["job"].delay(gate="never")
            psutil.Process(setup.journal.wait("start", number).pid).kill()
            killed_at = time.monotonic()
            while setup.held():
                pass
            times.append((time.monotonic() - killed_at) * 1000)
    show(
        "From a child's kill to its free lock",
        ["median, ms", "worst, ms"],
        [[median(times), max(times)]],
    )
