import pytest
from sqlalchemy import create_engine, func, select, update

from celery_dblock import metadata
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


def test_takers_keep_the_table_bounded_without_any_purge(locker, url):
    fill(url, 600)
    for number in range(800):
        locker.try_acquire(f"tag {number % 3}").release()
    # On SQLite, takes with no pause between them can keep a sweep out until it gives up.
    wait_until(lambda: locker.try_acquire("tag 0").release() or count(url) == 3, timeout=60)
