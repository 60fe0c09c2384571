"""The main job, on MySQL with real workers."""

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from celery_dblock import ConfigurationError, LockHeld
from tests.support.waiting import wait_until


@pytest.mark.parametrize("base_class", [False, True], ids=["decorator", "base class"])
def test_of_a_hundred_sends_one_runs_and_the_rest_raise_lock_held(deploy, base_class):
    setup = deploy(task={"base_class": base_class}, workers=2)
    results = [setup.job.delay(gate="gate") for _ in range(100)]
    wait_until(lambda: sum(result.ready() for result in results) == 99)
    (winner,) = [result for result in results if not result.ready()]
    (lock,) = setup.locker.locks()
    setup.journal.open_gate()

    assert winner.get(10) == "k"
    assert (lock.task_id, lock.task_name) == (winner.id, "job")
    assert [event.pid for event in setup.journal.events("start")] == [lock.pid]
    for loser in set(results) - {winner}:
        assert loser.state == "REVOKED"
        with pytest.raises(LockHeld, match=rf"'job:k' is held by job\[{winner.id}\]"):
            loser.get(10)
    logs = "".join(worker.logs() for worker in setup.worker_cluster)
    assert logs.count("skipped: 'job:k' is held by job[") == 99


def test_ten_workers_come_up_together_on_an_empty_database(deploy):
    setup = deploy(workers=10, pool="solo", conf={"worker_prefetch_multiplier": 1})
    results = [setup.job.delay(key=str(number), seconds=0.2) for number in range(40)]
    assert [result.get(60) for result in results] == [str(number) for number in range(40)]


def test_no_ending_leaks_the_lock(deploy):
    setup = deploy(
        tasks={
            "job": {},
            "base": {"base_class": True},
            "on_failure": {"broken_hook": "on_failure"},
            "after_return": {"broken_hook": "after_return"},
            "soft": {"soft_time_limit": 0.3},
        }
    )
    endings = ["fail", "ignore", "reject", "exit", "retry", "replace", "unserializable", "call"]
    sends = [(name, {"then": ending}) for name in ("job", "base") for ending in endings]
    sends += [("on_failure", {"then": "fail"}), ("after_return", {}), ("soft", {"seconds": 60})]
    for number, (name, arguments) in enumerate(sends):
        setup.app.send_task(name, kwargs={"key": str(number), **arguments})
        setup.journal.wait("end", key=str(number))
        wait_until(lambda: not setup.held(), 10, f"the release after {name} {arguments}")


def test_the_lock_covers_the_users_after_return(deploy):
    setup = deploy(task={"broken_hook": "report"})
    setup.job.delay()
    assert setup.journal.wait("after_return").held == 1
    wait_until(lambda: not setup.held(), 10)


def test_a_failing_result_backend_leaks_nothing(deploy, tmp_path):
    (results := tmp_path / "results").mkdir()
    setup = deploy(backend=f"file://{results}")
    setup.job.delay(gate="gate")
    setup.journal.wait("start")
    results.rmdir()
    setup.journal.open_gate()
    setup.worker.assert_log_exists("FileNotFoundError")
    wait_until(lambda: not setup.held(), 10)


def test_a_canvas_around_a_skipped_task_fails_at_once(deploy):
    setup = deploy()
    job, plain, note = setup.job, setup.task("plain"), setup.task("note")
    assert setup.locker.try_acquire("job:k")
    for canvas in (
        chain(job.s(), plain.s(), plain.s()),
        chain(plain.s(), job.s()),
        chain(job.s().set(ignore_result=True), plain.s()),
        chain(job.s(), group(plain.s(), plain.s())),
        chain(job.s(), group(plain.s(), plain.s()), plain.s()),
        group(plain.s(), job.s()),
        chord([plain.s(), job.s()], plain.s()),
        chord([plain.s(), chain(job.s(), plain.s())], plain.s()),
        chord([plain.s(), plain.s()], job.s()),
        job.s().on_error(note.s()),
    ):
        with pytest.raises((LockHeld, ChordError), match="is held by"):
            canvas.delay().get(10)
    assert not setup.journal.events("start")


def test_raise_fails_the_task_and_error_callbacks_and_autoretry_apply(deploy):
    raises = {"lock": {"on_conflict": "raise"}}
    setup = deploy(
        tasks={
            "job": raises,
            "retries": {**raises, "autoretry": True},
            "retries on base": {**raises, "autoretry": True, "base_class": True},
            "skips": {"autoretry": True},
        }
    )
    lease = setup.locker.try_acquire("job:k")
    failed = setup.job.s().on_error(setup.task("note").s()).delay()
    skipped = setup.task("skips").delay()
    for result, state in ((failed, "FAILURE"), (skipped, "REVOKED")):
        with pytest.raises(LockHeld):
            result.get(10)
        assert result.state == state
    setup.journal.wait("note")
    retrying = [setup.task(name).delay() for name in ("retries", "retries on base")]
    wait_until(lambda: all(result.state == "RETRY" for result in retrying))
    lease.release()
    assert [result.get(20) for result in retrying] == ["k", "k"]


def test_wait_blocks_for_the_lock_before_the_conflict_applies(deploy):
    setup = deploy(tasks={"job": {"lock": {"wait": 60}}, "brief": {"lock": {"wait": 0.3}}})
    lease = setup.locker.try_acquire("job:k")
    patient = setup.job.delay()
    with pytest.raises(LockHeld):
        setup.task("brief").delay().get(10)
    assert not patient.ready()
    lease.release()
    assert patient.get(10) == "k"


def test_an_overlong_tag_fails_the_task_unrun(deploy):
    setup = deploy()
    with pytest.raises(ConfigurationError, match="job: a tag may have up to 4096"):
        setup.job.delay(key="x" * 5000).get(10)
    assert not setup.journal.events("start")


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent", "eventlet"])
def test_a_workers_next_task_never_loses_to_its_last(deploy, pool):
    conf = {"worker_prefetch_multiplier": 200}
    setup = deploy(pool=pool, concurrency=1, task={"ignore_result": True}, conf=conf)
    for _ in range(150):
        setup.job.delay()
    setup.journal.wait("end", 150)


@pytest.mark.parametrize(("pool", "concurrency"), [("prefork", 32), ("gevent", 1000)])
def test_a_worker_opens_four_connections_at_most(deploy, mysql, pool, concurrency):
    url = mysql.new_database()
    user = url.rpartition("/")[2]
    mysql.admin(f"ALTER USER {user} WITH MAX_USER_CONNECTIONS 4")
    setup = deploy({"ttl": 10}, url=url, pool=pool, concurrency=concurrency, backend=None)
    for number in range(concurrency):
        setup.job.delay(key=str(number), seconds=2)
    setup.app.send_task("celery_dblock.purge")
    setup.journal.wait("end", concurrency, timeout=90, lost=False)
    setup.worker.assert_log_exists("Task celery_dblock.purge")
    assert "max_user_connections" not in setup.worker.logs()
