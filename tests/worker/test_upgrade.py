"""A rolling deploy from the release that wrote table format 1."""

import signal

import pytest
from click.testing import CliRunner
from sqlalchemy import create_engine, inspect, make_url

from celery_dblock import LockHeld
from celery_dblock.cli import dblock
from tests.support import releases
from tests.support.waiting import stays_true, wait_until

QUEUE = {"on_conflict": "queue"}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return releases.unpack(releases.FORMAT_1, tmp_path_factory.mktemp("release"))


def test_old_and_new_workers_exclude_each_other(deploy, old):
    setup = deploy(workers=0)
    setup.start(arguments=("-Q", "old"), **old)
    assert setup.job.apply_async(queue="old").get(20) == "k"
    assert inspect(create_engine(setup.plan["conf"]["dblock_url"])).get_table_names() == [
        "celery_dblock"
    ]
    setup.start(arguments=("-Q", "new"))
    for holder, rival in (("old", "new"), ("new", "old")):
        running = setup.job.apply_async(kwargs={"gate": holder}, queue=holder)
        setup.journal.wait("start", id=running.id)
        assert [lock.task_id for lock in setup.locker.locks()] == [running.id]
        with pytest.raises(LockHeld):
            setup.job.apply_async(queue=rival).get(20)
        setup.journal.open_gate(holder)
        assert running.get(20) == "k"
    tokens = [event.token for event in setup.journal.events("start")]
    assert tokens == sorted(set(tokens))


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_waiters_that_were_in_the_broker_run_once(deploy, old, broker):
    setup = deploy(QUEUE, broker=broker, workers=0)
    old_worker = setup.start(**old)
    with setup.locker.hold("job:k"):
        results = [setup.job.delay(seconds=0.02) for _ in range(30)]
        wait_until(lambda: all(f"[{result.id}] ignored" in old_worker.logs() for result in results))
        setup.start()
    setup.journal.wait("end", 5)
    old_worker.signal_main(signal.SIGTERM)
    assert [result.get(90) for result in results] == ["k"] * 30
    assert stays_true(lambda: sorted(setup.started()) == sorted(r.id for r in results), 2)
    assert setup.journal.most_at_once() == 1


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_without_ddl_rights_locking_goes_on_and_the_log_names_the_command(deploy, mysql, broker):
    url = mysql.new_database()
    user = make_url(url).username
    setup = deploy(QUEUE, url=url, broker=broker, workers=0)
    assert setup.held() == []  # which creates the lock table alone
    mysql.admin(f"REVOKE CREATE ON {user}.* FROM {user}")
    setup.start()
    with setup.locker.hold("job:k"):
        results = [setup.job.delay() for _ in range(3)]
        wait_until(lambda: "is requeued, since it cannot be stored" in setup.logs())
    assert [result.get(60) for result in results] == ["k"] * 3
    assert "celery-dblock migrate" in setup.logs()

    mysql.admin(f"GRANT CREATE ON {user}.* TO {user}")
    for _ in range(2):
        assert CliRunner().invoke(dblock, ["--url", url, "migrate"]).exit_code == 0
    with setup.locker.hold("job:k", wait=20):
        stored = setup.job.delay()
        setup.until_waiting(1)
    assert stored.get(20) == "k"
    assert len(setup.started()) == 4
