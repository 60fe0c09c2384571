"""Outages, partitions, lost replies, failover and wrong clocks."""

import signal
import time
from datetime import datetime, timedelta, timezone

import psutil
import pytest
from sqlalchemy import create_engine, make_url

from celery_dblock import LeaseLost, Locker
from tests.support.processes import is_alive
from tests.support.proxy import Proxy
from tests.support.servers import MySQL
from tests.support.timing import CUT_OFF_TTL
from tests.support.waiting import stays_true, wait_until


@pytest.fixture
def proxy(mysql):
    url = mysql.new_database()
    with Proxy(url) as proxy:
        proxy.direct = Locker(url)
        yield proxy


@pytest.mark.alone
def test_tasks_ride_out_a_killed_mysql(deploy):
    ttl = 30  # a worker and MySQL must both start within two thirds of it
    with MySQL() as mysql:
        setup = deploy({"ttl": ttl}, url=mysql.new_database())
        running = setup.job.delay(key="running", gate="gate")
        setup.journal.wait("start")
        mysql.kill()
        killed_at = time.monotonic()
        new = setup.job.delay(key="new")
        setup.start()
        setup.worker.assert_log_exists("waits for the lock database")
        assert not setup.journal.events("start", key="new")
        mysql.start()
        assert time.monotonic() - killed_at < ttl * 2 / 3, "the outage itself was too long"
        assert new.get(30) == "new"
        assert stays_true(lambda: "job:running" in setup.held(), killed_at + ttl - time.monotonic())
        setup.journal.open_gate()
        assert running.get(20) == "running"


def test_a_lease_outlasts_an_outage_of_two_thirds_of_its_ttl(deploy, proxy):
    setup = deploy({"ttl": 9}, url=proxy.url)
    result = setup.job.delay(gate="gate")
    setup.journal.wait("start")
    port, proxy.target_port = proxy.target_port, 1
    proxy.reset_connections()
    assert stays_true(lambda: not setup.journal.events("end"), 6)
    proxy.target_port = port
    assert stays_true(proxy.direct.locks, 3.5)
    setup.journal.open_gate()
    assert result.get(20) == "k"


@pytest.mark.parametrize(
    ("pool", "how"),
    [
        ("prefork", "sleep"),
        ("solo", "sleep"),
        ("threads", "nap"),
        ("gevent", "sleep"),
        ("gevent", "spin"),
        ("eventlet", "sleep"),
    ],
)
def test_a_task_that_is_cut_off_is_stopped_before_its_lock_can_pass(deploy, proxy, pool, how):
    setup = deploy({"ttl": CUT_OFF_TTL}, url=proxy.url, pool=pool)
    result = setup.job.delay(seconds=100, how=how)
    setup.journal.wait("start")
    proxy.dropping = True
    assert proxy.direct.try_acquire("job:k", wait=CUT_OFF_TTL + 14)
    assert setup.journal.events("stopped")
    with pytest.raises(LeaseLost, match="'job:k' was lost"):
        result.get(20)
    proxy.dropping = False
    assert setup.job.delay(key="next").get(60) == "next"


@pytest.mark.parametrize("how", ["swallow", "stopped"])
def test_a_child_that_does_not_stop_is_killed_in_time(deploy, proxy, how):
    setup = deploy({"ttl": CUT_OFF_TTL}, url=proxy.url)
    setup.job.delay(seconds=100, how="swallow")
    child = psutil.Process(setup.journal.wait("start").pid)
    if how == "stopped":
        child.suspend()
    proxy.dropping = True
    assert proxy.direct.try_acquire("job:k", wait=CUT_OFF_TTL + 14)
    assert not is_alive(child)
    assert bool(setup.journal.events("swallowed")) == (how == "swallow")
    setup.worker.assert_log_exists(f"Killing process {child.pid}")


def test_on_lost_continue_lets_the_task_run_on(deploy, proxy):
    setup = deploy({"ttl": CUT_OFF_TTL, "on_lost": "continue"}, url=proxy.url)
    result = setup.job.delay(gate="gate")
    setup.journal.wait("start")
    proxy.dropping = True
    assert proxy.direct.try_acquire("job:k", wait=CUT_OFF_TTL + 14)
    setup.journal.open_gate()
    assert result.get(20) == "k"
    assert setup.journal.wait("end").lost


def test_a_forced_release_stops_that_task_alone(deploy):
    setup = deploy({"ttl": 3}, pool="gevent")
    forced, spared = (setup.job.delay(key=key, gate="gate") for key in ("forced", "spared"))
    setup.journal.wait("start", 2)
    setup.locker.force_release("job:forced")
    with pytest.raises(LeaseLost):
        forced.get(20)
    setup.journal.open_gate()
    assert spared.get(20) == "spared"


@pytest.mark.parametrize("reset", [True, False], ids=["reset", "silence"])
def test_lost_replies_cause_no_refusal_and_no_leak(deploy, proxy, reset):
    setup = deploy(url=proxy.url)
    assert setup.job.delay(key="warm").get(20) == "warm"
    for count, statement in enumerate((b"INSERT INTO", b"SET owner = ''"), start=1):
        wait_until(lambda: not proxy.direct.locks(), 20)
        proxy.lose_reply_to(statement, reset)
        assert setup.job.delay().get(30) == "k"
        wait_until(lambda: proxy.replies_lost == count)  # noqa: B023
    assert setup.job.delay().get(30) == "k"
    wait_until(lambda: not proxy.direct.locks(), 20)


def test_a_request_that_its_task_gives_up_on_leaks_nothing(deploy, proxy):
    setup = deploy(url=proxy.url, task={"soft_time_limit": 1})
    assert setup.job.delay(key="warm").get(20) == "warm"
    proxy.lose_reply_to(b"INSERT INTO", reset=False)
    result = setup.job.delay()
    setup.worker.assert_log_exists("waits for the lock database")
    assert not setup.journal.events("start", key="k")
    assert "job:k" in [lock.tag for lock in proxy.direct.locks()]
    assert result.get(30) == "k"
    wait_until(lambda: not proxy.direct.locks(), 20)


def test_a_fenced_row_holds_up_no_other_tag(deploy, mysql):
    url = mysql.new_database()
    setup = deploy(url=url, concurrency=3)
    lease = setup.locker.try_acquire("job:fenced")
    with create_engine(url).begin() as connection:
        lease.fence(connection)
        refused = setup.job.delay(key="fenced")
        assert setup.job.delay(key="other").get(20) == "other"
        refused.get(20, propagate=False)
    assert refused.state == "REVOKED"


def test_failover_to_a_replica(deploy):
    gtids = ("--gtid-mode=ON", "--enforce-gtid-consistency")
    with MySQL("--server-id=1", *gtids) as primary, MySQL("--server-id=2", *gtids) as replica:
        primary.admin("CREATE USER copier", "GRANT REPLICATION SLAVE ON *.* TO copier")
        replica.admin(
            "SET GLOBAL read_only = ON",
            f"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {primary.port},"
            " SOURCE_USER = 'copier', SOURCE_AUTO_POSITION = 1, SOURCE_SSL = 1",
            "START REPLICA",
        )
        url = primary.new_database()
        with Proxy(url) as proxy:
            setup = deploy({"ttl": 12}, url=proxy.url)
            kept = setup.job.delay(key="kept", gate="gate")
            setup.journal.wait("start")
            ((done,),) = primary.admin("SELECT @@gtid_executed")
            assert replica.admin(f"SELECT WAIT_FOR_EXECUTED_GTID_SET('{done}', 30)") == ((0,),)
            replica.admin("STOP REPLICA")
            missed = setup.job.delay(key="missed", gate="gate")
            old_token = setup.journal.wait("start", key="missed").token

            # Connections to the old primary stay open: only its errors can move the worker.
            primary.admin("SET GLOBAL super_read_only = ON")
            replica.admin("SET GLOBAL read_only = OFF")
            proxy.target_port = replica.port

            with pytest.raises(LeaseLost):
                missed.get(20)
            assert setup.job.delay(key="missed").get(30) == "missed"
            assert setup.journal.wait("start", 2, key="missed").token > old_token
            promoted = Locker(make_url(url).set(port=replica.port))
            assert stays_true(lambda: promoted.try_acquire("job:kept") is None, 12)
            setup.journal.open_gate()
            assert kept.get(20) == "kept"


def test_wrong_clocks_and_time_zones_have_no_effect(deploy, tmp_path):
    setup = deploy({"ttl": 3, "on_conflict": "queue"}, workers=0)
    (tmp_path / "sitecustomize.py").write_text(  # which the keeper loads too
        "import os, time, time_machine\n"
        "time_machine.travel(time.time() + int(os.environ['SKEW'])).start()"
    )
    for skew, zone in (("10800", "Pacific/Kiritimati"), ("-10800", "America/Adak")):
        setup.start(env={"PYTHONPATH": str(tmp_path), "SKEW": skew, "TZ": zone})
    first = setup.job.delay(gate="gate")
    setup.journal.wait("start")
    waiters = [setup.job.delay() for _ in range(10)]
    (lock,) = setup.locker.locks()
    assert abs(lock.acquired_at - datetime.now(timezone.utc)) < timedelta(minutes=1)
    assert stays_true(lambda: len(setup.journal.events("start")) == 1, 4)
    setup.journal.open_gate()
    assert [result.get(60) for result in (first, *waiters)] == ["k"] * 11
    assert setup.journal.most_at_once() == 1
    clocks = [event.wall_clock - time.time() for event in setup.journal.events("clock")]
    assert all(abs(skew) > 10_000 for skew in clocks)


def test_a_frozen_worker_that_wakes_is_stopped(deploy):
    setup = deploy({"ttl": 12})  # which gives it a second to stop, before it is killed
    result = setup.job.delay(seconds=100)
    setup.journal.wait("start")
    setup.workers[0].signal_all(signal.SIGSTOP)
    successor = setup.locker.try_acquire("job:k", wait=20)
    setup.workers[0].signal_all(signal.SIGCONT)
    with pytest.raises(LeaseLost):
        result.get(20)
    assert [lock.token for lock in setup.locker.locks()] == [successor.token]
