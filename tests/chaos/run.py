"""One chaos run, of one configuration."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from celery_dblock import DBLockError

from . import checker
from .app import OPTIONS, TRIGGERS, UNIQUE_TTL
from .deployment import deployed
from .faults import EVERYWHERE, FAULTS, crash

POOLS = ("prefork", "prefork", "threads", "gevent")
_BACKLOG = 100
_MOST_AILING = 3
_SILENCE = 3 * UNIQUE_TTL  # after which nothing more will happen by itself
# Tasks that queue always reach their body, so they are sent more often.
_LOAD = [*OPTIONS, *("queue", "limit", "several", "shared", "shared", "ordered")]


class Outcome(NamedTuple):
    sections: Counter  # by task
    faults: Counter
    excused: Counter
    violations: list
    seconds: float


def run(folder, configuration, seed, sections, faults, pools=POOLS):
    """``faults`` is how many to draw, or a list of them."""
    began, fate = time.monotonic(), random.Random(f"faults {seed} {configuration}")
    if isinstance(faults, int):
        deck = [fault for fault, weight in FAULTS.items() for _ in range(weight)]
        decks = (fate.sample(deck, len(deck)) for _ in range(faults // len(deck) + 1))
        faults = [fault for shuffled in decks for fault in shuffled][:faults]
    with deployed(folder, configuration, pools) as chaos:
        stalls = _strike(chaos, random.Random(f"load {seed}"), fate, sections, faults)
        _drain(chaos)
        history = chaos.history()
        violations = [*stalls, *checker.check(history, chaos.counters())]
        stored = (json.dumps(vars(event)) + "\n" for event in history.all("stored"))
        (folder / "stored").write_text("".join(stored))
        return Outcome(
            Counter(event.task for event in history.all("start")),
            Counter(event.name for event in history.all("fault") if event.name != "crash"),
            history.excused,
            violations,
            time.monotonic() - began,
        )


def _strike(chaos, load, fate, sections, faults):
    """Keeps the workers busy, and spreads the faults evenly over the sections."""
    plan, ailing = list(faults), {}
    done, progressed_at = 0, time.monotonic()
    with ThreadPoolExecutor(len(chaos.hosts)) as threads:

        def strike(fault, host):
            ailing[host] = fault, threads.submit(_suffer, fault, host, random.Random(fate.random()))

        while done < sections or plan or ailing:
            for host, (_, future) in list(ailing.items()):
                if future.done():
                    ailing.pop(host)[1].result()
            for host in chaos.hosts:
                if host not in ailing and host.worker.exit_code() is not None:
                    strike(crash, host)
            struck = len(faults) - len(plan)
            well = [host for host in chaos.hosts if host not in ailing]
            is_due = plan and done and done * len(faults) >= struck * sections
            if is_due and well and len(ailing) < _MOST_AILING:
                is_taken = any(fault in EVERYWHERE for fault, _ in ailing.values())
                if fault := next((f for f in plan if not (is_taken and f in EVERYWHERE)), None):
                    plan.remove(fault)
                    strike(fault, fate.choice(well))
            # A load that is ahead of the faults slows down, which leaves the cores to the rest.
            is_ahead = done * len(faults) > (struck + _MOST_AILING) * sections or done >= sections
            backlog = chaos.backlog()
            for _ in range(
                2 if backlog is None else min(_BACKLOG - backlog, 4 if is_ahead else 40)
            ):
                _send(chaos, load)
            with suppress(DBLockError):
                chaos.journal.write("locks", held=chaos.locks(), final=False)
            if done < (done := chaos.sections()):
                progressed_at = time.monotonic()
            if time.monotonic() - progressed_at > 180:
                return ["stall: no task has started for three minutes"]
            time.sleep(0.2)
    return []


def _send(chaos, dice):
    seconds = dice.choices([0.003, 0.03, 1], [88, 11, 1])[0]
    name = dice.choice(_LOAD)
    retries = name not in (*TRIGGERS, "unique") and dice.random() < 0.05
    spawns = seconds == 1 and dice.random() < 0.5
    chaos.send_any(dice, [name], seconds=seconds, spawns=spawns, retries=int(retries))


def _suffer(fault, host, dice):
    reaches = [each.name for each in (host.chaos.hosts if fault in EVERYWHERE else [host])]
    since = time.monotonic()
    fault(host, dice)
    host.chaos.journal.write("fault", name=fault.__name__, reaches=reaches, since=since)


def _drain(chaos):
    """Until nothing is owed or held, or the workers have long been silent."""
    done, progressed_at = 0, time.monotonic()
    while True:
        for host in chaos.hosts:
            if host.worker.exit_code() is not None:
                _suffer(crash, host, None)
        is_over = chaos.backlog() == 0 and not any(checker.losses(chaos.history()))
        held = chaos.locks()
        if done < (done := chaos.sections()):
            progressed_at = time.monotonic()
        elif (is_over and not held) or time.monotonic() - progressed_at > _SILENCE:
            return chaos.journal.write("locks", held=held, final=True)
        time.sleep(0.5)
