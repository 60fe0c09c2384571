"""An app, its broker and its workers, as local processes."""

import itertools
import json
import signal
import sys
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import psutil
from celery.result import AsyncResult
from kombu.utils.imports import symbol_by_name

from celery_dblock import Locker

from .journal import Journal
from .processes import ROOT, Process
from .waiting import wait_until

# It talks to Redis from inside the garbage collector, which can deadlock this process.
del AsyncResult.__del__

BROKER_SETTINGS = {
    "quorum": {
        "task_default_queue_type": "quorum",
        "broker_transport_options": {"confirm_publish": True},
    },
    "sqs": {
        "broker_transport_options": {
            "is_secure": False,
            "polling_interval": 0.05,
            "wait_time_seconds": 1,
        },
        "worker_enable_remote_control": False,
    },
}


class Worker(Process):
    """Shaped like the containers that pytest-celery's nodes wrap."""

    @property
    def name(self):
        return self.log.stem

    def ready(self):
        if self.exit_code() is not None:
            raise RuntimeError(f"the worker ended:\n{self.logs()}")
        return " ready." in self.logs()

    def keepers(self):
        return [member for member in self.family() if "celery_dblock.keeper" in _words(member)]

    def pool_children(self):
        return [m for m in self.family() if m.pid != self.pid and "worker" in _words(m)]

    def kill_all_but_its_keeper(self):
        children = self.pool_children()
        self.signal_main(signal.SIGKILL)
        for child in children:
            with suppress(psutil.NoSuchProcess):  # a child may follow its parent by itself
                child.kill()


class Deployment:
    def __init__(self, folder, url, broker, backend, builder="tests.support.jobs:build", **plan):
        conf = {
            "dblock_url": url,
            "broker_url": broker,
            "result_backend": backend,
            "task_default_queue": f"q{uuid4().hex[:8]}",
            "control_exchange": f"c{uuid4().hex[:8]}",
            "broker_connection_retry_on_startup": True,
            **plan.pop("conf", {}),
        }
        self.plan = {"builder": builder, "folder": str(folder), "conf": conf, **plan}
        self.folder = folder
        self.app = symbol_by_name(builder)(self.plan)
        self.journal = Journal(folder)
        self.locker = Locker(url)
        self.workers = []
        self._numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.destroy()
        self.app.close()

    def celery(self, *arguments, conf=None, env=None, kind=Process, prefix=(), root=ROOT):
        plan = {**self.plan, "conf": {**self.plan["conf"], **(conf or {})}}
        process = kind(
            [
                *prefix,
                Path(sys.executable).with_name("celery"),
                "-A",
                "tests.support.worker_app",
                *arguments,
            ],
            self.folder / f"process{next(self._numbers)}.log",
            {"PLAN": json.dumps(plan), "C_FORCE_ROOT": "1", **(env or {})},
            cwd=root,
        )
        self.workers.append(process)
        return process

    def launch(self, pool="prefork", concurrency=2, arguments=(), loglevel="INFO", **options):
        return self.celery(
            *("worker", "-P", pool, "-c", concurrency, "-l", loglevel),
            *("-n", f"w{uuid4().hex[:6]}@localhost", *arguments),
            *("--without-mingle", "--without-gossip", "--without-heartbeat"),
            kind=Worker,
            **options,
        )

    def start(self, count=1, **options):
        workers = [self.launch(**options) for _ in range(count)]
        for worker in workers:
            wait_until(worker.ready, 90, "a worker to start")
        return workers[0]

    def held(self):
        return [lock.tag for lock in self.locker.locks()]


def _words(process):
    try:
        return process.cmdline()
    except Exception:
        return []
