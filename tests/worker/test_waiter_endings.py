"""Waiters that expire, are revoked or cancelled, or that no worker can run."""

import json
import time

import pytest
from celery import chain, chord
from celery.exceptions import ChordError, TaskRevokedError
from click.testing import CliRunner
from sqlalchemy import create_engine, text

from celery_dblock.cli import dblock
from tests.support import servers
from tests.support.waiting import stays_true, wait_until

QUEUE = {"on_conflict": "queue"}


def command(setup, *arguments, typed=None):
    url = setup.plan["conf"]["dblock_url"]
    return CliRunner().invoke(dblock, ["--url", url, *arguments], typed, catch_exceptions=False)


def test_expires_and_revoke_end_a_waiter_that_is_far_from_the_front(deploy):
    setup = deploy(QUEUE)
    with setup.locker.hold("job:k"):
        ahead = [setup.job.delay() for _ in range(20)]
        stamped = setup.job.s()
        stamped.stamp(batch="7")
        doomed = [setup.job.delay(), stamped.delay(), setup.job.apply_async(expires=6)]
        setup.until_waiting(23)
        doomed[0].revoke()
        setup.app.control.revoke_by_stamped_headers({"batch": "7"})
        for result in doomed:
            with pytest.raises(TaskRevokedError):
                result.get(20)
        setup.until_waiting(20, timeout=5)
    assert [result.get(30) for result in ahead] == ["k"] * 20
    assert len(setup.started()) == 20


def test_a_revoke_holds_after_every_worker_has_restarted(deploy):
    setup = deploy(QUEUE, backend=None)
    with setup.locker.hold("job:k"):
        revoked, kept = setup.job.delay(), setup.job.delay()
        setup.until_waiting(2)
        revoked.revoke()
        setup.until_waiting(1)
        setup.workers[0].destroy()
    setup.start()
    setup.journal.wait("end")
    assert stays_true(lambda: setup.started() == [kept.id], 1)


def test_cancel_shows_asks_and_fails_the_canvases(deploy):
    setup = deploy(QUEUE)
    job, plain = setup.job, setup.task("plain")
    with setup.locker.hold(["job:k", "job:other"]):
        canvases = [chain(job.s(), plain.s()).delay(), chord([job.s(), plain.s()], plain.s())()]
        spared, alone = job.delay(key="other"), job.delay(key="other")
        setup.until_waiting(4)
        summary = command(setup, "waiters").output.splitlines()
        assert [line.split()[:2] for line in summary[1:]] == [["job:k", "2"], ["job:other", "2"]]
        listed = json.loads(command(setup, "waiters", "*other", "--json").output)
        assert {waiter["task_id"] for waiter in listed} == {spared.id, alone.id}

        assert command(setup, "cancel", "job:k", typed="n\n").exit_code == 1
        assert "no waiter matches" in command(setup, "cancel", "absent", "--yes").output
        assert "Cancelled 2 waiter(s)" in command(setup, "cancel", "job:k", typed="y\n").output
        assert command(setup, "cancel", alone.id, "--yes").exit_code == 0
        for result in (*canvases, alone):
            with pytest.raises((TaskRevokedError, ChordError), match="cancelled"):
                result.get(10)
    assert spared.get(20) == "other"
    assert setup.started() == [spared.id]


def test_cancel_needs_no_worker_when_it_has_the_app(deploy):
    setup = deploy({"ordered": True}, workers=0)
    result = setup.job.delay()
    process = setup.celery("dblock", "cancel", "*", "--yes")
    assert wait_until(lambda: [process.exit_code()] if process.exit_code() is not None else []) == [
        0
    ]
    assert result.state == "REVOKED"


@pytest.mark.parametrize("lacks", ["queue", "task", "broker"])
def test_a_waiter_that_no_worker_can_run_is_shown_and_passed(deploy, lacks):
    tasks = {"job": {"lock": QUEUE}, "old name": {"lock": QUEUE}}
    with servers.Redis() as other_broker:
        url = other_broker.url if lacks == "broker" else None
        setup = deploy(tasks=tasks, workers=0, backend=None)
        queue = "side" if lacks == "queue" else setup.app.conf.task_default_queue
        first = setup.start(arguments=("-Q", queue), conf={"broker_url": url} if url else None)
        with setup.locker.hold("job:k"):
            with setup.app.connection_for_write(url) as connection:
                name = "old name" if lacks == "task" else "job"
                stranded = setup.app.send_task(name, queue=queue, connection=connection)
            setup.until_waiting(1)
            first.destroy()
            del setup.plan["tasks"]["old name"]
            setup.start()
            behind = setup.job.delay()
            setup.until_waiting(2)
    assert stays_true(lambda: not setup.started(), 1.5)  # its worker may just be restarting
    age(setup, 30)
    assert setup.journal.wait("start", timeout=10).id == behind.id
    assert setup.until_waiting(1) == [stranded.id]
    assert setup.locker.waiters()[0].stranded
    assert f"no worker runs {name} on queue {queue}" in command(setup, "waiters").output


def test_a_waiter_whose_worker_is_only_busy_is_not_stranded(deploy):
    setup = deploy(QUEUE, concurrency=1)
    with setup.locker.hold("job:k"):
        setup.job.delay()
        setup.until_waiting(1)
        setup.job.delay(key="busy", gate="never")
        age(setup, 30)
        aged_at = time.monotonic()
        wait_until(lambda: not setup.locker.waiters()[0].stranded)
        assert time.monotonic() - aged_at < 15


def age(setup, seconds):
    """As if so many seconds had passed."""
    with create_engine(setup.plan["conf"]["dblock_url"]).begin() as connection:
        connection.execute(text(f"UPDATE celery_dblock_waiters SET since = since - {seconds}e6"))
        connection.execute(text("DELETE FROM celery_dblock WHERE lock_key LIKE 'x_route%'"))
