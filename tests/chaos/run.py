"""One chaos run."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from sqlalchemy import create_engine, text

from celery_dblock import StoreUnavailable
from tests.support.deployment import Deployment
from tests.support.servers import MySQL, RabbitMQ, Redis
from tests.support.waiting import wait_until

from . import checker
from .app import LOCKS, SCHEMA, TTL
from .faults import FAULTS, Host

POOLS = ("prefork", "prefork", "threads", "gevent")
TAGS_PER_TASK = 4
MOST_IN_FLIGHT = 250


class Chaos(Deployment):
    def __init__(self, folder, url, broker, backend, broken):
        conf = {
            "broker_transport_options": {"confirm_publish": True},
            "broker_heartbeat": 0,
            "worker_cancel_long_running_tasks_on_connection_loss": False,
            "worker_lost_wait": 1,
        }
        super().__init__(
            *(folder, url, broker, backend, "tests.chaos.app:build"),
            conf=conf,
            counters_url=url,
            broken=broken,
        )
        self.mysql_turn, self.sending = threading.Lock(), threading.RLock()
        self.states = {}
        self._unfinished = set()

    def send(self, dice, seconds, holds_gil=False, time_limit=None, limited=False):
        limited = limited or bool(time_limit)
        # A coalesced copy that is revoked takes the triggers before it along, as is documented.
        name = dice.choice([name for name in LOCKS if name != "coalesce" or not limited])
        number, before = dice.randrange(TAGS_PER_TASK), time.monotonic()
        with self.sending:
            task = self.app.tasks[name]
            task_id = task.apply_async((number, seconds, holds_gil), time_limit=time_limit).id
            self._unfinished.add(task_id)
        about = {"task": name, "tag": f"{name}:{number}", "limited": limited}
        self.journal.write("sent", id=task_id, before=before, **about)
        return task_id

    def in_flight(self):
        with self.sending:
            backend, ids = self.app.backend, list(self._unfinished)
            stored = backend.mget([backend.get_key_for_task(i) for i in ids]) if ids else []
            for task_id, value in zip(ids, stored, strict=True):
                self.states[task_id] = backend.decode(value)["status"] if value else "PENDING"
                if self.states[task_id] in backend.READY_STATES:
                    self._unfinished.discard(task_id)
            return len(self._unfinished)

    def sample_locks(self, final=False):
        held = [(lock.tag, lock.token) for lock in self.locker.locks()]
        self.journal.write("locks", held=held, final=final)


def run(folder, seed, sections, faults, broken=False, report=print):
    """Returns the violations."""
    with ExitStack() as stack:
        mysql, rabbitmq, redis = (stack.enter_context(kind()) for kind in (MySQL, RabbitMQ, Redis))
        url = mysql.new_database()
        engine = create_engine(url, pool_pre_ping=True)
        _create_counters(engine)
        chaos = stack.enter_context(Chaos(folder, url, rabbitmq.url, redis.url, broken))
        hosts = [Host(f"host{n}", pool, chaos, mysql) for n, pool in enumerate(POOLS)]
        for host in hosts:
            stack.enter_context(host.to_mysql)
            stack.enter_context(host.to_broker)
            host.boot()

        began = time.monotonic()
        struck = _strike(chaos, hosts, seed, sections, faults, report)
        with suppress(TimeoutError):
            wait_until(lambda: time.sleep(0.2) or not chaos.in_flight(), 120)
        with suppress(TimeoutError):
            wait_until(lambda: not chaos.held(), 3 * TTL)
        chaos.sample_locks(final=True)

        with engine.connect() as connection:
            increments = "SELECT COUNT(*) FROM increments WHERE increments.tag = counters.tag"
            counters = connection.execute(
                text(f"SELECT tag, n, ({increments}) FROM counters")
            ).all()
        events = chaos.journal.events()
        offset = time.time() - time.monotonic()
        violations = list(checker.check(events, counters, chaos.states, offset))
        report(
            f"seed {seed}: {len(checker.sections(events))} critical sections, "
            f"{sum(row[2] for row in counters)} fenced updates, {sum(struck.values())} faults, "
            f"{len(violations)} violations, {time.monotonic() - began:.0f} s\n"
            f"faults: {dict(struck)}\ntasks: {dict(Counter(chaos.states.values()))}"
        )
        return violations


def _create_counters(engine):
    tags = [{"tag": f"{name}:{n}"} for name in LOCKS for n in range(TAGS_PER_TASK)]
    with engine.begin() as connection:
        for statement in SCHEMA:
            connection.execute(text(statement))
        connection.execute(text("INSERT INTO counters VALUES (:tag, 0)"), tags)


def _strike(chaos, hosts, seed, sections, faults, report):
    """Keeps the workers busy, and spreads the faults evenly over the sections."""
    load, fate = random.Random(f"load {seed}"), random.Random(f"faults {seed}")
    plan = fate.choices(list(FAULTS), list(FAULTS.values()), k=faults)
    struck, ailing = Counter(), {}
    done, progressed_at = 0, time.monotonic()
    with ThreadPoolExecutor(len(hosts)) as threads:
        while done < sections or plan or ailing:
            for _ in range(min(MOST_IN_FLIGHT - chaos.in_flight(), 25)):
                chaos.send(load, seconds=load.choices([0.003, 0.03, 1], [85, 14, 1])[0])
            for host, fault in list(ailing.items()):
                if fault.done():
                    ailing.pop(host).result()
            if plan and len(ailing) < 2 and done * faults >= struck.total() * sections:
                host, fault = fate.choice([h for h in hosts if h not in ailing]), plan.pop()
                chaos.journal.write("fault", name=fault.__name__, worker=host.name)
                ailing[host] = threads.submit(fault, host, random.Random(fate.random()))
                struck[fault.__name__] += 1
                if struck.total() % 20 == 0:
                    report(f"{done} sections, {struck.total()} faults")
            with suppress(StoreUnavailable):
                chaos.sample_locks()
            if done < (done := chaos.journal.count("start")):
                progressed_at = time.monotonic()
            if time.monotonic() - progressed_at > 120:
                raise RuntimeError("no task has started for two minutes")
            time.sleep(0.2)
    return struck
