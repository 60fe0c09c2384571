"""The servers and workers of one configuration, and the sender that feeds them."""

import itertools
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from uuid import uuid4

from kombu.exceptions import ChannelError, OperationalError
from sqlalchemy import NullPool, create_engine, make_url

from celery_dblock import DBLockError, metadata
from tests.support.deployment import Deployment
from tests.support.servers import MySQL, RabbitMQ, Redis
from tests.support.waiting import wait_until

from .app import TRIGGERS, UNIQUE_TTL
from .faults import VISIBILITY_TIMEOUT, Host
from .history import History

_TAGS_PER_TASK = 4
_SENDS_PER_TRIGGER_TAG = 100
_SCHEMA = (
    "CREATE TABLE counters (tag VARCHAR(40) PRIMARY KEY, n INTEGER NOT NULL)",
    "CREATE TABLE increments (id SERIAL, tag VARCHAR(40) NOT NULL, KEY (tag))",
    # The database itself says what was ever stored, whichever process died just then.
    "CREATE TABLE stored_waiters (id SERIAL, task_id TEXT, at DOUBLE)",
    "CREATE TRIGGER note_waiter AFTER INSERT ON celery_dblock_waiters FOR EACH ROW "
    "INSERT INTO stored_waiters (task_id, at) VALUES (NEW.task_id, UNIX_TIMESTAMP(NOW(6)))",
)


@contextmanager
def deployed(folder, configuration, pools, concurrency=3, broken=False):
    with ExitStack() as stack:
        mysql = stack.enter_context(MySQL("--skip-log-bin", "--performance-schema=OFF"))
        broker = stack.enter_context(Redis() if configuration.broker == "redis" else RabbitMQ())
        backend = stack.enter_context(Redis()).url if configuration.has_backend else None
        chaos = stack.enter_context(Chaos(folder, configuration, mysql, broker, backend, broken))
        # Before any worker starts, since it would create the same tables at the same moment.
        metadata.create_all(create_engine(chaos.plan["counters_url"], poolclass=NullPool))
        chaos.sql(*_SCHEMA)
        for number, pool in enumerate(pools):
            chaos.hosts.append(host := Host(f"host{number}", pool, chaos, concurrency))
            stack.enter_context(host.to_mysql)
            stack.enter_context(host.to_broker)
            host.launch()
        for host in chaos.hosts:
            wait_until(host.worker.ready, 180)
        yield chaos


class Chaos(Deployment):
    def __init__(self, folder, configuration, mysql, broker, backend, broken):
        url = mysql.new_database()
        is_redis = configuration.broker == "redis"
        conf = {
            "broker_transport_options": (
                {"visibility_timeout": VISIBILITY_TIMEOUT}
                if is_redis
                else {"confirm_publish": True}
            ),
            "broker_heartbeat": 0,
            "worker_cancel_long_running_tasks_on_connection_loss": False,
            "worker_lost_wait": 1,
            "dblock_broker_name": "chaos",  # each host knows it by its own proxy's address
            "dblock_unique_ttl": UNIQUE_TTL,
        }
        plan = {"counters_url": url, "broken": broken, "acks_late": configuration.acks_late}
        builder = "tests.chaos.app:build"
        super().__init__(folder, url, broker.url, backend, builder, conf=conf, **plan)
        self.configuration, self.mysql, self.broker = configuration, mysql, broker
        self.database = make_url(url).database
        self.hosts = []
        self.sending = threading.RLock()
        connection = self.app.connection_for_write()
        self.broker_errors = (OperationalError, OSError, *connection.connection_errors)
        self._sends = itertools.count(1)
        self._last_send = 0

    def sql(self, *statements):
        return self.mysql.admin(f"USE {self.database}", *statements)

    def send_any(self, dice, names, **how):
        name = dice.choice(names)
        number, other = dice.sample(range(_TAGS_PER_TASK), 2)
        if name in (*TRIGGERS, "unique"):  # tags fall silent, so no later run hides a lost trigger
            number = self._last_send // _SENDS_PER_TRIGGER_TAG
        return self.send(name, number, other, **how)

    def send(self, name, number=0, other=1, options=None, doomed=False, **how):
        """The task's id, or None if the send raised: such a task may run, and need not."""
        task = self.app.tasks[name]
        with self.sending, suppress(DBLockError, *self.broker_errors):
            n = self._last_send = next(self._sends)
            args, before, absorbed = (n, number, other), time.monotonic(), False
            if name == "chain":
                task_id, next_id = str(uuid4()), str(uuid4())
                first = task.si(*args, next_id=next_id, **how).set(task_id=task_id)
                (first | task.si(*args).set(task_id=next_id)).apply_async()
            else:
                result = task.apply_async(args, how, **options or {})
                task_id, absorbed = result.id, getattr(result, "deduplicated", False)
            about = {"task": name, "id": task_id, "retries": 0, "n": n, "number": number}
            self.journal.write("sent", **about, before=before, doomed=doomed, absorbed=absorbed)
            return task_id
        return None

    def has_started(self, task_id):
        return bool(self.events("start", id=task_id))

    def events(self, kind=None, **wanted):
        with self.sending:  # a journal is read by one thread at a time
            return self.journal.events(kind, **wanted)

    def sections(self):
        with self.sending:
            return self.journal.count("start")

    def backlog(self):
        """How many tasks wait in the broker and in the table. None while either is down."""
        with suppress(Exception), self.app.connection_for_write() as connection:
            channel, queued = connection.ensure_connection(max_retries=0).default_channel, 0
            if self.configuration.broker == "redis":
                # As each worker does, but those only every hundred seconds.
                channel.qos.restore_visible(num=1000, interval=1)
            with suppress(ChannelError):  # an empty queue does not exist in Redis
                queued = channel.queue_declare(self.app.conf.task_default_queue, passive=True)[1]
            return (
                queued + self.sql("SELECT COUNT(DISTINCT attempt) FROM celery_dblock_waiters")[0][0]
            )
        return None

    def locks(self):
        return [(lock.tag, lock.token) for lock in self.locker.locks()]

    def history(self):
        offset = time.time() - time.monotonic()
        stored = [
            SimpleNamespace(kind="stored", id=task_id, at=at - offset)
            for task_id, at in self.sql("SELECT task_id, at FROM stored_waiters")
        ]
        return History([*self.events(), *stored], self.configuration)

    def counters(self):
        increments = "SELECT COUNT(*) FROM increments WHERE increments.tag = counters.tag"
        return self.sql(f"SELECT tag, n, ({increments}) FROM counters")
