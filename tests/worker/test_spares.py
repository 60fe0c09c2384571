"""Waiters on Redis, where a fetch is a pop that the worker records only afterwards."""

import json
import signal

import pytest
from redis import Redis

from tests.support.waiting import stays_true, wait_until

VISIBILITY = 0.5


class Line:
    """One waiter, in a queue of its own that can be left without a consumer."""

    def __init__(self, deploy, redis, prefix):
        options = {"visibility_timeout": VISIBILITY, "global_keyprefix": prefix}
        self.setup = deploy(
            {"on_conflict": "queue"}, backend=None, conf={"broker_transport_options": options}
        )
        self.client, self.prefix = Redis.from_url(redis.url), prefix
        self.lease = self.setup.locker.try_acquire("job:k")
        self.first_worker = self.start_worker()
        self.setup.job.apply_async(queue="side")
        wait_until(lambda: "ignored" in self.first_worker.logs())

    def start_worker(self):
        return self.setup.start(arguments=("-Q", "side"))

    def strand_by_requeue(self):
        self.setup.app.control.cancel_consumer("side", reply=True, limit=2)
        wait_until(lambda: self.queued() and stays_true(self.queued, 1.2))  # outlasts a BRPOP
        self.first_worker.destroy()

    def strand_by_shutdown(self):
        self.first_worker.signal_main(signal.SIGTERM)
        wait_until(lambda: self.first_worker.exit_code() is not None)

    def queued(self):
        return self.client.llen(self.prefix + "side")

    def pop(self):
        """All that Redis sees of a worker that is killed as it fetches."""
        return json.loads(self.client.rpop(self.prefix + "side"))

    def queued_after_restoring(self):
        self.setup.restore_unacknowledged()
        return self.queued()


@pytest.fixture(params=["", "shop:"], ids=["plain", "key prefix"])
def line(request, deploy, redis):
    return Line(deploy, redis, request.param)


@pytest.mark.parametrize("strand", [Line.strand_by_requeue, Line.strand_by_shutdown])
def test_a_waiter_that_is_popped_but_never_recorded_comes_back_and_runs_once(line, strand):
    strand(line)
    task_id = line.pop()["headers"]["id"]
    assert not line.queued()
    wait_until(line.queued_after_restoring)
    line.lease.release()
    line.start_worker()
    line.setup.journal.wait("end", id=task_id)
    wait_until(lambda: not line.client.exists(line.prefix + "unacked"))
    assert not line.client.exists(line.prefix + "unacked_index", line.prefix + "side")
    assert line.setup.journal.count("start") == 1


def purge(line):
    command = line.setup.celery("purge", "-f", "-Q", "side")
    wait_until(lambda: "Purged 1 message" in command.logs())


def delete(line):
    with line.setup.app.connection() as connection:
        queue = line.setup.app.amqp.queues["side"](connection.default_channel)
        queue.declare()
        queue.delete()


@pytest.mark.parametrize("drop", [purge, delete])
def test_a_waiter_in_a_backlog_is_not_doubled_and_can_be_dropped(line, drop):
    line.strand_by_shutdown()
    assert stays_true(lambda: line.queued_after_restoring() == 1, 4 * VISIBILITY)
    drop(line)
    assert stays_true(lambda: line.queued_after_restoring() == 0, 4 * VISIBILITY)
