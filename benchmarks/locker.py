"""Locker, called directly."""

import gc
import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

from celery_dblock import Locker

from . import contenders
from .timing import cycle, medians, new_tag, show

FLOOR = "two bare commits"


def _compare(bench, url, rounds):
    contenders.create_tables(url)
    makers = {
        FLOOR: contenders.bare_commits,
        "two commits through SQLAlchemy": contenders.bare_commits_through_sqlalchemy,
        "a bare insert and update": contenders.bare_insert_and_update,
        "celery-dblock": contenders.dblock,
    }
    locks = {name: make(url) for name, make in (makers | contenders.ROW_LOCKS).items()}
    if not url.startswith("sqlite"):
        locks["sqlalchemy-dlock"] = contenders.sqlalchemy_dlock(url)
    locks["celery-once (Redis)"] = contenders.celery_once_backend(bench.redis.url)
    locks["celery-singleton (Redis)"] = contenders.celery_singleton_backend(bench.redis.url)
    actions = {(n, tag): cycle(lock, tag) for n, lock in locks.items() for tag in (None, "same")}
    times = medians(actions, rounds)
    floor = times[FLOOR, None]
    return floor, {name: (times[name, None] / floor, times[name, "same"] / floor) for name in locks}


def take_and_release(bench):
    with ExitStack() as stack:
        urls = {"MySQL": bench.mysql.new_database()}
        urls["MySQL, +1 ms"] = stack.enter_context(bench.delayed(bench.mysql.new_database()))
        for kind in bench.other_databases:
            urls[kind.__name__] = stack.enter_context(kind()).new_database()
        results = {
            name: _compare(bench, url, 40 if name == "MySQL" else 10) for name, url in urls.items()
        }
        gc.collect()  # closes the contenders' connections while their servers still run
    rows = [["two bare commits, in ms", *(floor * 1000 for floor, _ in results.values())]]
    for name in list(results["MySQL"][1])[1:]:
        ratios = (ratios.get(name) for _, ratios in results.values())
        rows.append([name, *("{:.2f} / {:.2f}".format(*r) if r else "-" for r in ratios)])
    show("Take and release, over two bare commits (new tag / same tag)", ["", *results], rows)
    bench.chart["Take and release: time over two bare commits (less is better)"] = {
        name: ratios[0] for name, ratios in results["MySQL"][1].items() if name != FLOOR
    }


def options(bench):
    """Refusals and limits."""
    rows = []
    for label, url in bench.near_and_far():
        locker = Locker(url)
        actions = {"take and release": cycle(locker.hold)}
        held = [locker.try_acquire("held")]
        actions["refusal"] = partial(locker.try_acquire, "held")
        for limit in (2, 500):
            held += [locker.try_acquire(f"limit {limit}", limit=limit) for _ in range(limit - 1)]
            actions[limit] = cycle(partial(locker.hold, limit=limit), f"limit {limit}")
        base, *others = medians(actions, rounds=10).values()
        rows.append([label, *(other / base for other in others)])
        for lease in held:
            lease.release()
    columns = ["", "refusal", "last slot of limit=2", "last slot of limit=500"]
    show("Other calls, over a plain take and release", columns, rows)

    locker = Locker(bench.mysql.new_database(), ttl=3600)
    with locker.hold("held"):
        before = bench.mysql.status("Innodb_rows_updated") + bench.mysql.status(
            "Innodb_rows_inserted"
        )
        for _ in range(1000):
            locker.try_acquire("held")
        after = bench.mysql.status("Innodb_rows_updated") + bench.mysql.status(
            "Innodb_rows_inserted"
        )
    print(f"\nRows written by 1,000 refusals: {after - before}")


def hand_off(bench):
    rows, dice = [], random.Random(0)
    for label, url in bench.near_and_far():
        holder, waiter = Locker(url), Locker(url)

        def take_over(waiter=waiter):
            with waiter.hold("a", wait=10):
                return time.perf_counter()

        gaps, before, began = [], bench.mysql.status("Questions"), time.perf_counter()
        with ThreadPoolExecutor(1) as thread:
            for _ in range(40):
                with holder.hold("a"):
                    taken_at = thread.submit(take_over)
                    time.sleep(dice.uniform(0.15, 0.3))
                    released_at = time.perf_counter()
                gaps.append(taken_at.result() - released_at)
        rate = (bench.mysql.status("Questions") - before) / (time.perf_counter() - began)
        rows.append([label, median(gaps) * 1000, round(rate)])
    show("Hand-off to a blocked wait", ["", "median, ms", "statements a second"], rows)


def _count_cycles(url, seconds):
    action, count = cycle(Locker(url).hold, f"{new_tag()} {threading.get_native_id()}"), 0
    action()
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        action()
        count += 1
    return count / seconds


def capacity(bench):
    url, rows = bench.mysql.new_database(), []
    for count in (1, 4, 16):
        with multiprocessing.get_context("fork").Pool(count) as processes:
            rates = processes.starmap(_count_cycles, [(url, 3)] * count, chunksize=1)
        rows.append([count, round(sum(rates))])
    show("Locks a second from one database", ["processes", "takes and releases"], rows)
