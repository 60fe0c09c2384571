"""What every database must do."""

import gc
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from sqlalchemy import create_engine, text

from celery_dblock import ConfigurationError, LeaseLost, Locker, LockHeld
from tests.support.waiting import stays_true, wait_until


def test_a_held_tag_refuses_others_until_it_is_released(locker, url):
    other = Locker(url)
    with locker.hold("a"):
        assert other.try_acquire("a") is None
        with pytest.raises(LockHeld, match=f"'a' is held by .*:{os.getpid()}"), other.hold("a"):
            pass
        assert other.try_acquire("b")
    assert other.try_acquire("a")


def test_locks_names_the_holder_and_its_times(locker):
    lease = locker.try_acquire("a", ttl=timedelta(minutes=5))
    locker.try_acquire("gone").release()
    (info,) = locker.locks()
    assert (info.tag, info.token, info.task_id, info.task_name) == ("a", lease.token, None, None)
    assert (info.host, info.pid) == (socket.gethostname(), os.getpid())
    assert info.expires_at - info.acquired_at == timedelta(minutes=5)
    assert abs(info.acquired_at - datetime.now(timezone.utc)) < timedelta(seconds=30)
    assert pickle.loads(pickle.dumps(info)) == info


def test_hold_is_reentrant_in_its_thread_only(locker):
    def hold():
        with locker.hold("a"):
            pass

    with locker.hold("a") as outer:
        with locker.hold("a") as inner:
            assert inner is outer
        assert locker.try_acquire("a") is None
        with ThreadPoolExecutor() as threads, pytest.raises(LockHeld):
            threads.submit(hold).result()
    assert locker.locks() == []


def test_a_lease_from_try_acquire_is_not_reentered(locker):
    assert locker.try_acquire("a")
    with pytest.raises(LockHeld), locker.hold("a"):
        pass


def test_an_exception_releases_and_is_not_masked_by_a_loss(locker):
    with pytest.raises(KeyError), locker.hold("a"):
        locker.force_release("a")
        raise KeyError
    assert locker.locks() == []


def test_wait_gives_up_on_time_or_gets_the_lock(locker):
    lease = locker.try_acquire("a")
    began = time.monotonic()
    assert locker.try_acquire("a", wait=0.2) is None
    assert time.monotonic() - began >= 0.2
    threading.Timer(0.1, lease.release).start()
    assert locker.try_acquire("a", wait=30).token > lease.token


def test_an_unrenewed_lease_lapses_and_cannot_free_its_successor(locker):
    stale = locker.try_acquire("a", ttl=0.2, renew=False)
    fresh = locker.try_acquire("a", wait=30)
    assert stale.lost
    assert fresh.token > stale.token
    with pytest.raises(LeaseLost):
        stale.check()
    stale.release()
    stale.release()
    assert [info.token for info in locker.locks()] == [fresh.token]


def test_a_lease_is_renewed_even_when_nobody_keeps_it_or_its_locker(locker, url):
    Locker(url).try_acquire("a", ttl=4)  # the collection keeps the GIL from the renewing thread
    gc.collect()
    assert stays_true(lambda: locker.try_acquire("a") is None, 5)


def test_force_release_frees_the_tag_and_the_holder_finds_out(locker):
    lease = locker.try_acquire("a", ttl=10)
    assert locker.force_release("a")
    assert not locker.force_release("a")
    assert locker.try_acquire("a")
    wait_until(lambda: lease.lost)
    with pytest.raises(LeaseLost), locker.hold("b"):
        locker.force_release("b")


def test_tags_are_compared_exactly(locker):
    tags = ["order", "Order", "order ", "ördér", "😀", "😁", "\0", "\\x00", "\ud800", "a\tb", "%s"]
    tags += ["'; DROP TABLE celery_dblock; --", ":x ?", "😀" * 4096, "😀" * 4095 + "😁"]
    assert all(locker.try_acquire(tag) for tag in tags)
    assert [info.tag for info in locker.locks()] == sorted(tags)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.text(st.characters(), min_size=1))
@example("\\")
def test_any_tag_comes_back_as_it_went_in(locker, tag):
    with locker.hold(tag):
        assert [info.tag for info in locker.locks()] == [tag]
        assert locker.try_acquire(tag) is None


def test_a_lock_never_joins_the_callers_transaction(url):
    engine = create_engine(url, pool_size=1, max_overflow=0)
    with engine.connect() as connection:
        connection.execute(text("CREATE TABLE t (n INTEGER)"))
        connection.commit()
        connection.execute(text("SELECT 1"))
        assert Locker(engine).try_acquire("a")
        connection.execute(text("INSERT INTO t VALUES (1)"))
        connection.rollback()
        assert connection.scalar(text("SELECT COUNT(*) FROM t")) == 0
    assert Locker(url).try_acquire("a") is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_neither_inherits_nor_disturbs_the_parents_locks(locker):
    with locker.hold("a") as lease:
        if not (pid := os.fork()):
            status = 1
            try:
                lease.release()
                with locker.hold("b"), pytest.raises(LockHeld), locker.hold("a"):
                    pass
                gc.collect()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(pid, 0)[1] == 0
        assert [info.tag for info in locker.locks()] == ["a"]


def test_a_process_that_exits_releases_its_leases(locker, url):
    script = "import sys, celery_dblock as c; assert c.Locker(sys.argv[1]).try_acquire('a')"
    subprocess.run([sys.executable, "-c", script, url], check=True)
    assert locker.locks() == []


def test_ten_lockers_create_the_table_together(url):
    together = threading.Barrier(10)

    def take(_):
        locker = Locker(url)
        together.wait()
        return locker.try_acquire("a")

    with ThreadPoolExecutor(10) as threads:
        assert sum(map(bool, threads.map(take, range(10)))) == 1


def test_a_missing_table_is_named_when_it_may_not_be_created(url):
    with pytest.raises(ConfigurationError, match="table is missing"):
        Locker(url, table="order", create_table=False).try_acquire("a")
    assert Locker(url, table="order").try_acquire("a")
    assert Locker(url, table="order", create_table=False).try_acquire("a") is None
    assert Locker(url).try_acquire("a")


@pytest.mark.parametrize("limit", [2, 40])
def test_limit_admits_exactly_so_many_with_distinct_rising_tokens(locker, limit):
    with ThreadPoolExecutor(8) as threads:
        tries = list(threads.map(lambda _: locker.try_acquire("a", limit=limit), range(limit + 6)))
    leases = [lease for lease in tries if lease]
    assert len({lease.token for lease in leases}) == len(leases) == limit
    highest = max(lease.token for lease in leases)
    for lease in leases[:5]:
        lease.release()
        token = locker.try_acquire("a", limit=limit).token
        assert token > highest
        highest = token
    assert locker.force_release("a")
    assert locker.locks() == []


def test_lockers_that_disagree_on_the_limit_stay_within_the_larger(locker):
    leases = [locker.try_acquire("a", limit=limit) for limit in (1, 2, 3, 1, 2, 3, 3)]
    assert [bool(lease) for lease in leases] == [True] * 3 + [False] * 4


def test_a_handed_over_release_rides_with_the_next_take_and_frees_only_its_own(locker, monkeypatch):
    monkeypatch.setattr(locker._acquirer.manager.releases._writer, "run_by", lambda _due: None)
    mine, passed_on = locker.try_acquire("mine"), locker.try_acquire("passed on")
    locker.force_release("passed on")
    successor = locker.try_acquire("passed on")
    for lease in (mine, passed_on):
        lease._hold.release(wait=False)
    assert len(locker.locks()) == 2
    taken = locker.try_acquire("next")
    locker._acquirer.manager.renew_now(
        mine._hold.grant
    )  # as a renewal that was already under way would
    assert [lock.token for lock in locker.locks()] == [taken.token, successor.token]
