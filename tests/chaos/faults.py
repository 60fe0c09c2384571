"""The faults. Each takes a host, does its harm, and returns once the host is well again."""

import signal
import time
from contextlib import suppress

import psutil

from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

from .app import TTL


class Host:
    """A worker, with its own links to MySQL and to the broker."""

    def __init__(self, name, pool, deployment, mysql):
        self.name, self.pool, self.deployment, self.mysql = name, pool, deployment, mysql
        self.to_mysql = Proxy(deployment.plan["conf"]["dblock_url"])
        self.to_broker = Proxy(deployment.plan["conf"]["broker_url"])

    def boot(self):
        self.worker = self.deployment.launch(
            self.pool,
            concurrency=3,
            conf={"dblock_url": self.to_mysql.url, "broker_url": self.to_broker.url},
            env={"CHAOS_WORKER": self.name},
        )
        wait_until(self.worker.ready, 120)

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


def warm_shutdown(host, _dice):
    host.worker.signal_main(signal.SIGTERM)
    host.await_end(5 * TTL)
    host.reboot()


def kill_keeper(host, _dice):
    for keeper in host.worker.keepers():
        keeper.kill()
    time.sleep(1)


def stop_child(host, dice):
    with suppress(psutil.NoSuchProcess):
        child = host.task_process(dice)
        child.suspend()
        time.sleep(dice.uniform(0.2, 1.5) * TTL)
        child.resume()


def freeze(host, dice):
    since = time.monotonic()
    host.worker.signal_all(signal.SIGSTOP)
    time.sleep(dice.uniform(0.5, 1.5) * TTL)
    host.worker.signal_all(signal.SIGCONT)
    host.deployment.journal.write("freeze", worker=host.name, since=since)


def partition(host, dice):
    host.to_mysql.dropping = True
    time.sleep(dice.uniform(0.2, 1.5) * TTL)
    host.to_mysql.dropping = False


def lose_reply(host, dice):
    host.to_mysql.lose_reply_to(
        dice.choice([b"INSERT INTO", b"SET owner = ''"]), dice.random() < 0.7
    )


def cut_broker(host, _dice):
    """The broker then redelivers messages that are still running."""
    host.to_broker.reset_connections()
    time.sleep(1)


def kill_mysql(host, _dice):
    with host.deployment.mysql_turn:
        host.mysql.kill()
        host.mysql.start()


def hold_gil(host, dice):
    host.deployment.send(dice, seconds=TTL + 1, holds_gil=True)


def exceed_time_limit(host, dice):
    host.deployment.send(dice, seconds=3, time_limit=1)


def terminate(host, dice):
    task_id = host.deployment.send(dice, seconds=3, limited=True)
    time.sleep(0.5)
    with host.deployment.sending:
        host.deployment.app.control.revoke(task_id, terminate=True, signal="SIGKILL")


# By weight. Those that take a whole worker or the database down are slow to recover from.
FAULTS = {
    kill_child: 3,
    kill_main: 1,
    vanish: 1,
    warm_shutdown: 1,
    kill_keeper: 3,
    stop_child: 2,
    freeze: 3,
    partition: 3,
    lose_reply: 3,
    cut_broker: 2,
    kill_mysql: 1,
    hold_gil: 1,
    exceed_time_limit: 1,
    terminate: 1,
}
