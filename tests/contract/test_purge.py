import threading

import pytest
from sqlalchemy import create_engine, func, select, update

from celery_dblock import metadata
from celery_dblock.db.store import PURGE_BATCH, Store
from tests.support.rows import fill
from tests.support.waiting import wait_until

TABLE = metadata.tables["celery_dblock"]


def count(url):
    with create_engine(url).connect() as connection:
        return connection.scalar(select(func.count()).select_from(TABLE))


def change(url, **values):
    with create_engine(url).begin() as connection:
        connection.execute(update(TABLE).values(**values))


def test_purge_deletes_only_rows_that_have_been_free_for_ten_seconds(locker, url):
    live = locker.try_acquire("live")
    locker.try_acquire("just released").release()
    fill(url, 1300)
    assert locker.purge() == 1300
    assert count(url) == 2
    live.check()


def test_tokens_rise_across_a_purge(locker, url):
    with locker.hold("a") as first:
        pass
    change(url, expires_at=0, held_until=0)
    wait_until(locker.purge)
    assert first.token < locker.try_acquire("a").token < 2**53


def test_tokens_rise_when_the_databases_clock_is_set_back(locker, url):
    with locker.hold("a") as first:
        pass
    change(url, expires_at=0, held_until=0, token=first.token + 10**10)
    assert locker.purge() == 0
    assert locker.try_acquire("a").token == first.token + 10**10 + 1


@pytest.mark.parametrize("limit", [1, 2])
def test_a_release_counts_for_a_statement_whose_clock_is_older(locker, url, limit):
    for lease in [locker.try_acquire("a", limit=limit) for _ in range(limit)]:
        lease.release()
    times = (TABLE.c.acquired_at, TABLE.c.expires_at, TABLE.c.held_until)
    change(url, **{column.name: column + 10**9 for column in times})
    assert locker.locks() == []
    assert locker.try_acquire("a", limit=limit)


def test_takers_keep_the_table_bounded_though_a_sweep_is_slow(locker, url, monkeypatch):
    has_begun, may_go_on, purge_batch = threading.Event(), threading.Event(), Store.purge_batch

    def slow_batch(store, after):
        if not has_begun.is_set():
            after = ""  # in place of a random key
            has_begun.set()
            may_go_on.wait(120)
        return purge_batch(store, after)

    def take():
        locker.try_acquire([f"tag {number}" for number in range(10)]).release()

    # Three batches: the slow one, one that the takes ask for meanwhile, and one to catch up.
    fill(url, 2 * PURGE_BATCH + 100)
    monkeypatch.setattr(Store, "purge_batch", slow_batch)
    wait_until(lambda: take() or has_begun.is_set())
    for _ in range(2 * PURGE_BATCH // 10):
        take()
    may_go_on.set()
    wait_until(lambda: count(url) == 10)
