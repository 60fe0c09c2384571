import asyncio
import time

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from celery_dblock import ConfigurationError, LeaseLost, Locker, StoreUnavailable
from celery_dblock.db.fence import fence
from tests.support.databases import REMOTE
from tests.support.waiting import stays_true, wait_until

row_locking = pytest.mark.parametrize("database", REMOTE, indirect=True)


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
    locker.locks()  # creating the table must not use up the lease
    lease = locker.try_acquire("a", ttl=3, renew=False)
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
    locker.locks()
    fenced, other = locker.try_acquire("a", ttl=3), locker.try_acquire("b", ttl=3)
    with engine.begin() as connection:
        fenced.fence(connection)
        assert stays_true(lambda: not other.lost, 5)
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
    locker.locks()
    with locker.hold("a", ttl=3) as lease, engine.connect() as connection:
        for _ in range(60):
            lease.fence(connection)
            time.sleep(0.1)
            connection.commit()
        assert not lease.lost


@pytest.fixture(
    params=[
        pytest.param("mariadb", marks=pytest.mark.debian),
        "psycopg REPEATABLE READ",
        "psycopg SERIALIZABLE",
        "psycopg2 REPEATABLE READ",
    ]
)
def snapshots(request):
    """A Locker, and a connection whose transactions may lock only what their snapshot sees."""
    if request.param == "mariadb":
        url = request.getfixturevalue("mariadb").new_database()
        engine = create_engine(
            url, connect_args={"init_command": "SET innodb_snapshot_isolation = ON"}
        )
    else:
        driver, level = request.param.split(" ", 1)
        url = request.getfixturevalue("postgresql").new_database().replace("psycopg", driver)
        engine = create_engine(url, isolation_level=level)
    with engine.connect() as connection:
        connection.execute(text("CREATE TABLE writes (n INTEGER)"))
        connection.commit()
        yield Locker(url), connection
    engine.dispose()


def write_then_outlast_a_renewal(locker, connection):
    connection.execute(text("SELECT * FROM writes")).all()
    connection.execute(text("INSERT INTO writes VALUES (1)"))
    (before,) = locker.locks()
    wait_until(lambda: locker.locks()[0].expires_at > before.expires_at)


def test_a_lease_that_was_renewed_after_the_snapshot_can_fence(snapshots):
    locker, connection = snapshots
    lease = locker.try_acquire("a", ttl=3)
    write_then_outlast_a_renewal(locker, connection)
    lease.fence(connection)
    locker._acquirer.manager.renewer.grants.clear()  # as if its process had frozen
    wait_until(lambda: not locker.locks())
    with pytest.raises(StoreUnavailable, match="open transaction"):
        locker.try_acquire("a")
    connection.commit()
    assert writes(connection.engine) == 1
    assert locker.try_acquire("a")


@pytest.mark.parametrize("taken", [False, True], ids=["freed", "taken"])
def test_a_lease_that_was_lost_after_the_snapshot_cannot_fence(snapshots, taken):
    locker, connection = snapshots
    lease = locker.try_acquire("a", ttl=10)
    write_then_outlast_a_renewal(locker, connection)
    locker._acquirer.manager.renewer.grants.clear()  # so that only the database can tell
    locker.force_release("a")
    assert not taken or locker.try_acquire("a")
    with pytest.raises(LeaseLost):
        lease.fence(connection)
    connection.commit()
    assert writes(connection.engine) == 0


@pytest.mark.debian
def test_a_fence_leaves_snapshot_isolation_on_for_the_callers_rows(mariadb):
    lease = Locker(url := mariadb.new_database()).try_acquire("a")
    engine = create_engine(url, connect_args={"init_command": "SET innodb_snapshot_isolation = ON"})
    with engine.begin() as other:
        other.execute(text("CREATE TABLE writes AS SELECT 1 AS n"))
    with engine.connect() as connection:
        connection.execute(text("SELECT * FROM writes")).all()
        with engine.begin() as other:
            other.execute(text("UPDATE writes SET n = 2"))
        lease.fence(connection)
        with pytest.raises(DBAPIError, match="1020"):
            connection.execute(text("UPDATE writes SET n = 3"))


def test_a_postgresql_snapshot_older_than_the_lease_is_named(postgresql):
    locker = Locker(url := postgresql.new_database())
    locker.locks()
    with create_engine(url, isolation_level="REPEATABLE READ").connect() as connection:
        connection.execute(text("SELECT 1"))
        with pytest.raises(ConfigurationError, match="take the lock before"):
            locker.try_acquire("a").fence(connection)
        assert not connection.in_transaction()


def test_a_fence_of_several_rows_needs_them_all(locker, engine):
    grants = [locker.try_acquire(tag)._hold.grant for tag in "ab"]
    acquirer, keys = locker._acquirer, [key for grant in grants for key in grant.tokens]
    with engine.begin() as connection:
        assert not fence(acquirer.database, connection, keys, grants[0].owner, None)
        connection.execute(text("UPDATE celery_dblock SET owner = 'one'"))
        assert fence(acquirer.database, connection, keys, "one", None)


def test_an_async_session_is_told_how_to_fence(postgresql):
    locker = Locker(url := postgresql.new_database())
    lease = locker.try_acquire("a")

    async def use():
        engine = create_async_engine(url)
        async with AsyncSession(engine) as session:
            with pytest.raises(ConfigurationError, match=r"run_sync\(lease.fence\)"):
                lease.fence(session)
            await session.run_sync(lease.fence)
            await session.commit()
            locker.force_release("a")
            with pytest.raises(LeaseLost):
                await session.run_sync(lease.fence)
        await engine.dispose()

    asyncio.run(use())
