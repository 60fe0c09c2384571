import time

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from celery_dblock import ConfigurationError, LeaseLost, Locker, StoreUnavailable
from tests.support.waiting import stays_true, wait_until

row_locking = pytest.mark.parametrize(
    "database",
    ["mysql", pytest.param("mariadb", marks=pytest.mark.debian), "postgresql"],
    indirect=True,
)


@pytest.fixture
def engine(url):
    engine = create_engine(url)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE writes (n INTEGER)"))
    yield engine
    engine.dispose()


def writes(engine):
    with engine.connect() as connection:
        return connection.scalar(text("SELECT COUNT(*) FROM writes"))


@pytest.mark.parametrize("opener", [lambda engine: engine.connect(), Session], ids=["core", "orm"])
def test_only_the_current_holder_can_commit(locker, engine, opener):
    lease = locker.try_acquire("a")
    with opener(engine) as transaction:
        transaction.execute(text("INSERT INTO writes VALUES (1)"))
        lease.fence(transaction)
        transaction.commit()
        transaction.execute(text("SELECT * FROM celery_dblock")).all()  # a snapshot, soon stale
        locker.force_release("a")
        assert locker.try_acquire("a")
        transaction.execute(text("INSERT INTO writes VALUES (2)"))
        with pytest.raises(LeaseLost):
            lease.fence(transaction)
        transaction.commit()  # as code that swallows the error would
    assert writes(engine) == 1


def test_nobody_takes_over_between_the_fence_and_the_commit(locker, engine):
    lease = locker.try_acquire("a", ttl=1, renew=False)
    with engine.begin() as connection:
        lease.fence(connection)
        wait_until(lambda: not locker.locks())
        with pytest.raises(StoreUnavailable, match="open transaction"):
            locker.try_acquire("a")
    assert locker.try_acquire("a")


def test_a_fence_outside_a_transaction_is_an_error(locker, engine):
    lease = locker.try_acquire("a")
    connection = engine.execution_options(isolation_level="AUTOCOMMIT").connect()
    with connection, pytest.raises(ConfigurationError, match="autocommits"):
        lease.fence(connection)
    with pytest.raises(ConfigurationError, match="Connection or Session"):
        lease.fence(engine)


@row_locking
def test_an_open_fence_delays_no_other_lease(locker, engine, url):
    fenced, other = locker.try_acquire("a", ttl=1), locker.try_acquire("b", ttl=1)
    with engine.begin() as connection:
        fenced.fence(connection)
        assert stays_true(lambda: not other.lost, 2.5)
        assert [info.tag for info in Locker(url).locks()] == ["b"]


@row_locking
def test_a_fenced_lock_is_refused_and_its_release_lands_after_the_commit(locker, engine):
    with engine.begin() as connection:
        with locker.hold("a") as lease:
            lease.fence(connection)
            assert locker.try_acquire("a") is None
        assert locker.locks()
    wait_until(lambda: not locker.locks(), timeout=10)


@row_locking
def test_back_to_back_fences_do_not_starve_the_renewal(locker, engine):
    with locker.hold("a", ttl=1.5) as lease, engine.connect() as connection:
        for _ in range(30):
            lease.fence(connection)
            time.sleep(0.1)
            connection.commit()
        assert not lease.lost
