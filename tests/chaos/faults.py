"""The faults. Each takes a host, does its harm, and returns once the host is well again."""

import signal
import time
from contextlib import suppress

import psutil
import redis

from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

from .app import OPTIONS, TRIGGERS, TTL

VISIBILITY_TIMEOUT = 10


class Host:
    """A worker, with its own links to MySQL and to the broker."""

    def __init__(self, name, pool, chaos, concurrency=3):
        self.name, self.pool, self.chaos, self.concurrency = name, pool, chaos, concurrency
        self.to_mysql = Proxy(chaos.plan["conf"]["dblock_url"])
        self.to_broker = Proxy(chaos.plan["conf"]["broker_url"])

    def launch(self):
        self.worker = self.chaos.launch(
            self.pool,
            concurrency=self.concurrency,
            loglevel="WARNING",
            conf={"dblock_url": self.to_mysql.url, "broker_url": self.to_broker.url},
            env={"CHAOS_WORKER": self.name, "CHAOS_POOL": self.pool},
        )
        self.chaos.journal.write("boot", worker=self.name, log=self.worker.log.name)

    def boot(self):
        """A worker whose login is refused as it starts stops, and a supervisor tries again."""
        for _ in range(5):
            self.launch()
            with suppress(RuntimeError):
                return wait_until(self.worker.ready, 180)
            self.worker.destroy()
        return self.worker.ready()

    def reboot(self):
        self.worker.destroy()
        self.boot()

    def await_end(self, seconds):
        with suppress(TimeoutError):
            wait_until(lambda: not self.worker.family(), seconds)

    def task_process(self, dice):
        return dice.choice(self.worker.pool_children() or [psutil.Process(self.worker.pid)])


def kill_child(host, dice):
    with suppress(psutil.NoSuchProcess):
        host.task_process(dice).kill()
    if host.pool != "prefork":
        host.await_end(TTL)
        host.reboot()


def kill_main(host, _dice):
    host.worker.signal_main(signal.SIGKILL)
    host.await_end(TTL)
    host.reboot()


def vanish(host, _dice):
    host.reboot()


def crash(host, _dice):
    """Not struck, but found: the worker has ended by itself."""
    report = host.worker.logs().partition("Unrecoverable error: ")[2].partition("\n[")[0]
    host.chaos.journal.write("crash", log=host.worker.log.name, report=report)
    host.reboot()


def warm_shutdown(host, _dice):
    host.worker.signal_main(signal.SIGTERM)
    host.await_end(5 * TTL)
    host.reboot()


def kill_keeper(host, _dice):
    for keeper in host.worker.keepers():
        with suppress(psutil.NoSuchProcess):
            keeper.kill()
    time.sleep(1)


def stop_child(host, dice):
    with suppress(psutil.NoSuchProcess):
        child = host.task_process(dice)
        child.suspend()
        time.sleep(dice.uniform(0.2, 1.5) * TTL)
        child.resume()


def freeze(host, dice):
    host.worker.signal_all(signal.SIGSTOP)
    time.sleep(dice.uniform(0.5, 1.5) * TTL)
    host.worker.signal_all(signal.SIGCONT)


def partition(host, dice):
    host.to_mysql.dropping = True
    time.sleep(dice.uniform(0.2, 1.5) * TTL)
    host.to_mysql.dropping = False


def lose_reply(host, dice):
    lost = host.to_mysql.replies_lost
    host.to_mysql.lose_reply_to(
        dice.choice([b"INSERT INTO", b"SET owner = ''"]), dice.random() < 0.7
    )
    with suppress(TimeoutError):
        wait_until(lambda: host.to_mysql.replies_lost > lost, TTL)
    time.sleep(1)


def cut_broker(host, _dice):
    """The broker then redelivers messages that are still running."""
    host.to_broker.reset_connections()
    time.sleep(1)


def redeliver(host, dice):
    """A long run, which outlasts Redis's visibility timeout and every connection to the broker."""
    host.chaos.send_any(dice, ("skip", "queue", "limit"), seconds=VISIBILITY_TIMEOUT + 1)
    time.sleep(2)
    for each in host.chaos.hosts:
        each.to_broker.reset_connections()
    time.sleep(1)


def kill_broker(host, _dice):
    """RabbitMQ comes back with what it has confirmed, and Redis with nothing."""
    host.chaos.broker.kill()
    host.chaos.broker.start()


def restart_broker(host, _dice):
    """In good order, so that Redis too keeps its messages."""
    broker = host.chaos.broker
    if host.chaos.configuration.broker == "redis":
        with redis.Redis.from_url(broker.url) as client:
            client.config_set("save", "86400 1")  # so that it saves as it stops
    broker.process.signal_main(signal.SIGTERM)
    wait_until(lambda: broker.process.exit_code() is not None, 120)
    broker.kill()
    broker.start()
    (broker.home / "dump.rdb").unlink(missing_ok=True)


def kill_mysql(host, _dice):
    host.chaos.mysql.kill()
    host.chaos.mysql.start()


def refuse_logins(host, dice):
    chaos = host.chaos
    chaos.mysql.admin(f"ALTER USER {chaos.database} ACCOUNT LOCK")
    for each in chaos.hosts:
        each.to_mysql.reset_connections()
    time.sleep(dice.uniform(0.2, 1.5) * TTL)
    chaos.mysql.admin(f"ALTER USER {chaos.database} ACCOUNT UNLOCK")


def fail_over(host, dice):
    """As clients see one that loses no commit: read-only, then new connections that can write."""
    chaos = host.chaos
    chaos.mysql.admin("SET GLOBAL read_only = ON")
    time.sleep(dice.uniform(0.2, 1.5) * TTL)
    for each in chaos.hosts:
        each.to_mysql.reset_connections()
    chaos.mysql.admin("SET GLOBAL read_only = OFF")


def hold_gil(host, dice):
    host.chaos.send_any(dice, _SINGLE, seconds=TTL + 1, holds_gil=True)


def exceed_time_limit(host, dice):
    how = {"seconds": 3, "spawns": dice.random() < 0.7}
    host.chaos.send_any(dice, _SINGLE, options={"time_limit": 1}, doomed=True, **how)


def terminate(host, dice):
    chaos = host.chaos
    if task_id := chaos.send_any(dice, _SINGLE, doomed=True, seconds=3, spawns=dice.random() < 0.7):
        with suppress(TimeoutError):
            wait_until(lambda: time.sleep(0.3) or chaos.has_started(task_id), 3)
        with chaos.sending, suppress(*chaos.broker_errors):
            chaos.app.control.revoke(task_id, terminate=True, signal="SIGKILL")


# A trigger that is revoked takes those before it along, as is documented.
_SINGLE = [name for name in OPTIONS if name not in (*TRIGGERS, "chain")]
# These reach every host, and strike one at a time.
EVERYWHERE = (redeliver, kill_broker, restart_broker, kill_mysql, refuse_logins, fail_over)
# By weight. Those that take a whole worker or a server down are slow to recover from.
FAULTS = {
    kill_child: 4,
    kill_main: 1,
    vanish: 1,
    warm_shutdown: 1,
    kill_keeper: 3,
    stop_child: 2,
    freeze: 2,
    partition: 3,
    lose_reply: 3,
    cut_broker: 3,
    hold_gil: 1,
    exceed_time_limit: 2,
    terminate: 2,
    **dict.fromkeys(EVERYWHERE, 1),
}
