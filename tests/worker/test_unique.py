import multiprocessing
import signal

import psutil
import pytest
from celery import chain, chord, group
from celery.exceptions import TaskRevokedError
from kombu.exceptions import EncodeError
from sqlalchemy import make_url

from celery_dblock import LockHeld, signals
from celery_dblock.db import keys
from tests.support import jobs
from tests.support.processes import free_port
from tests.support.waiting import stays_true, wait_until

UNIQUE = {"unique": True}


def reservations(setup):
    return setup.locker._acquirer.taken_rows(keys.UNIQUE)


def published(setup):
    with setup.app.connection() as connection:
        return connection.default_channel.client.llen(setup.app.conf.task_default_queue)


def send_many(plan):
    job = jobs.build(plan).tasks["job"]
    return {job.delay().id for _ in range(125)}, psutil.Process().children()


def test_a_thousand_sends_from_eight_processes_publish_one_message(deploy):
    setup = deploy(UNIQUE, workers=0)
    with multiprocessing.get_context("fork").Pool(8) as senders:
        answers = senders.map(send_many, [setup.plan] * 8, chunksize=1)
    (task_id,) = set().union(*(ids for ids, _ in answers))
    assert not any(helpers for _, helpers in answers)
    assert published(setup) == 1
    setup.start()
    assert setup.app.AsyncResult(task_id).get(20) == "k"


def test_a_running_task_absorbs_sends_and_a_finished_one_does_not(deploy):
    setup = deploy(UNIQUE, task={"linger": 0.2})
    running = setup.app.send_task("job", kwargs={"gate": "gate"})
    setup.journal.wait("start")
    assert setup.job.delay().id == running.id
    with pytest.raises(LockHeld):
        setup.app.send_task("job").get(20)
    setup.journal.open_gate()
    running.get(20)
    assert [setup.job.delay().get(20) for _ in range(3)] == ["k"] * 3
    assert len(setup.journal.events("start")) == 4


def test_the_reservation_ends_with_every_ending(deploy):
    setup = deploy(UNIQUE, backend=None)

    def ends(what):
        wait_until(lambda: not reservations(setup), 15, f"the reservation to end after {what}")

    for then in ("fail", "ignore", "reject", "exit", "retry", "replace", "send"):
        runs = 2 if then in ("retry", "replace", "send") else 1
        setup.job.delay(key=then, then=then)
        setup.journal.wait("end", runs, key=then)
        ends(then)
    setup.job.apply_async(countdown=1).revoke()
    ends("a revoke")
    setup.job.apply_async(countdown=1, expires=0.5)
    ends("expiry")
    with setup.locker.hold("job:k"):
        setup.job.delay()
        ends("a skip")
    with pytest.raises(EncodeError):
        setup.job.delay(object())
    ends("a failed publish")
    setup.job.delay(gate="never")
    pid = setup.journal.wait("start", key="k").pid
    (child,) = [child for child in setup.workers[0].pool_children() if child.pid == pid]
    child.send_signal(signal.SIGKILL)
    ends("a kill")


def test_a_send_after_a_revoked_ones_get_runs(deploy):
    setup = deploy(UNIQUE)
    setup.until_listening()
    revoked = setup.job.apply_async(countdown=3)
    revoked.revoke()
    with pytest.raises(TaskRevokedError):
        revoked.get(20)
    assert setup.job.delay().get(20) == "k"


def test_a_vanished_messages_reservation_lapses_and_allows_for_its_eta(deploy):
    setup = deploy(UNIQUE, workers=0, conf={"dblock_unique_ttl": "0.5"})
    first = setup.job.apply_async(countdown=1.5)
    (row,) = reservations(setup)
    assert row.expires_at - row.acquired_at == 2_000_000
    setup.app.control.purge()
    wait_until(lambda: setup.job.delay().id != first.id)
    assert published(setup) == 1


def test_an_absorbed_send_says_so(deploy, caplog):
    setup, heard = deploy(UNIQUE, workers=0), []

    def receive(outcome, task_id, **_):
        heard.append((outcome, task_id))

    signals.lock_refused.connect(receive)
    with caplog.at_level("INFO", "celery_dblock"):
        first, second = setup.job.delay(), setup.job.delay()
    signals.lock_refused.disconnect(receive)
    assert (first.deduplicated, second.deduplicated) == (False, True)
    assert heard == [("deduplicated", first.id)]
    assert caplog.text.count("is absorbed by") == 1
    assert setup.locker.waiters() == []


def test_a_send_that_a_purged_copy_absorbed_runs_when_the_reservation_lapses(deploy):
    setup = deploy(UNIQUE, workers=0, conf={"dblock_unique_ttl": 5})
    dead = setup.job.delay()
    setup.app.control.purge()
    absorbed = [setup.job.delay() for _ in range(3)]
    assert {result.id for result in absorbed} == {dead.id}
    setup.start()
    assert absorbed[0].get(30) == "k"
    assert stays_true(lambda: setup.started() == [dead.id], 1)


@pytest.mark.parametrize("ending", ["return", "kill"])
def test_a_send_that_a_running_copy_absorbed_runs_only_if_that_copy_dies(deploy, ending):
    setup = deploy({**UNIQUE, "ttl": 3}, backend=None)
    setup.job.delay(gate="gate")
    pid = setup.journal.wait("start").pid
    assert setup.job.delay().deduplicated
    assert stays_true(lambda: len(setup.started()) == 1, 4)  # which outlasts the first lease
    if ending == "kill":
        psutil.Process(pid).kill()
        setup.journal.wait("start", 2)
    setup.journal.open_gate()
    assert stays_true(lambda: len(setup.started()) == 1 + (ending == "kill"), 4)


def test_a_send_that_a_long_waiter_absorbed_does_not_run_as_well(deploy):
    setup = deploy({**UNIQUE, "on_conflict": "queue"}, conf={"dblock_unique_ttl": 2})
    with setup.locker.hold("job:k"):
        first = setup.job.delay()
        assert setup.job.delay().deduplicated
        setup.until_waiting(1)
        assert stays_true(lambda: setup.journal.count("arrived") == 1, 4)
    first.get(20)
    assert stays_true(lambda: setup.started() == [first.id], 1)


def test_a_send_right_after_a_revoke_runs(deploy):
    setup = deploy(UNIQUE, backend=None)
    setup.until_listening()
    for number in range(20):
        setup.job.apply_async(kwargs={"key": str(number)}, countdown=2).revoke()
        again = setup.job.apply_async(kwargs={"key": str(number)}, countdown=2)
        assert not again.deduplicated
    setup.journal.wait("end", 20)


def test_a_revoke_from_elsewhere_ends_the_reservation_and_the_absorbed_send_runs(deploy):
    setup = deploy(UNIQUE, backend=None)
    setup.until_listening()
    first = setup.job.apply_async(countdown=5)
    assert setup.job.apply_async(countdown=5).deduplicated
    setup.app.control.broadcast("revoke", {"task_id": first.id})
    wait_until(lambda: not reservations(setup), 3)
    assert setup.journal.wait("start").id != first.id
    assert stays_true(lambda: len(setup.started()) == 1, 1)


def test_only_a_copy_that_is_due_no_later_absorbs_a_send(deploy):
    setup = deploy(UNIQUE, workers=0)
    tomorrow = setup.job.apply_async(countdown=86400, expires=86401)
    soon = setup.job.apply_async(countdown=60)
    now = setup.job.delay()
    assert len({tomorrow.id, soon.id, now.id}) == published(setup) == 3
    assert setup.job.apply_async(countdown=60).id == now.id


def test_a_retry_keeps_its_tag_and_reservation_though_the_body_changed_its_arguments(deploy):
    setup = deploy(builder="tests.support.flows:build")
    first = setup.task("drain").delay([1, 2, 3])
    wait_until(lambda: first.state == "RETRY")
    assert setup.task("drain").apply_async([[1, 2, 3]], countdown=60).id == first.id
    first.get(20)
    assert len({tuple(event.tokens) for event in setup.journal.events("start")}) == 1


def test_no_part_of_a_canvas_is_dropped(deploy):
    setup = deploy({**UNIQUE, "on_conflict": "queue"})
    job, plain = setup.job, setup.task("plain")
    job.apply_async(countdown=600)
    assert chain(job.s(), job.s()).delay().get(20) == "k"
    assert group(job.s(), job.s()).delay().get(20) == ["k", "k"]
    assert chord([job.s(), plain.s()], job.s()).delay().get(20) == "k"
    plain.apply_async(link=job.s())
    setup.journal.wait("end", 7)


def test_tasks_that_share_a_tag_do_not_absorb_each_other(deploy):
    setup = deploy(tasks={"job": {"lock": UNIQUE}, "other": {"lock": UNIQUE}}, workers=0)
    assert setup.job.delay().id != setup.task("other").delay().id


def test_the_message_is_published_while_the_database_is_down(deploy, mysql):
    down = make_url(mysql.new_database()).set(port=free_port()).render_as_string(False)
    setup = deploy(UNIQUE, url=down, workers=0)
    assert setup.job.delay().id != setup.job.delay().id
    assert published(setup) == 2
