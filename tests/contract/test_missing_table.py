"""Tables that are dropped, restored, full, or may not be created."""

import pytest
from sqlalchemy import create_engine, event, inspect, make_url

from celery_dblock import ConfigurationError, Locker, StoreUnavailable, metadata
from celery_dblock.db import database as database_module
from celery_dblock.db.store import PURGE_BATCH
from celery_dblock.errors import TableFull
from tests.support.rows import fill
from tests.support.servers import MySQL
from tests.support.waiting import wait_until

LOCKS, WAITERS = metadata.tables["celery_dblock"], metadata.tables["celery_dblock_waiters"]


@pytest.fixture
def engine(url):
    engine = create_engine(url, isolation_level="AUTOCOMMIT")
    yield engine
    engine.dispose()


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(database_module, "DEFAULT_TTL", 1)


def attempt(locker, tag, **options):
    try:
        return locker.try_acquire(tag, **options)
    except StoreUnavailable:
        return None


def count_waiters(locker):
    connections = locker._acquirer.manager.store.connections
    table = connections.database.waiters_table
    return connections.execute(f"SELECT COUNT(*) FROM {table.name}", table=table).rows[0][0]


def test_a_restore_is_not_disturbed_and_keeps_its_holder(locker, url, engine):
    rival = Locker(url)
    lease = locker.try_acquire("a", ttl=600)
    assert rival.try_acquire("a") is None
    with engine.connect() as connection:
        dump = [row._asdict() for row in connection.execute(LOCKS.select())]
        LOCKS.drop(connection)
        with pytest.raises(StoreUnavailable, match=r"created again in 60 s"):
            rival.try_acquire("a")
        LOCKS.create(connection)
        with pytest.raises(StoreUnavailable, match="was dropped and is back"):
            rival.try_acquire("a")
        connection.execute(LOCKS.insert(), dump)
    assert [lock.token for lock in rival.locks()] == [lease.token]


@pytest.mark.parametrize("restored", [False, True], ids=["for good", "restored empty"])
def test_a_tag_is_free_again_only_once_its_holder_knows_of_the_drop(
    short_waits, url, engine, restored
):
    lease, rival = Locker(url, ttl=4).try_acquire("a"), Locker(url, ttl=4)
    assert rival.try_acquire("a") is None
    LOCKS.drop(engine)
    assert not attempt(rival, "a")
    if restored:
        LOCKS.create(engine)
    assert rival.try_acquire("a", wait=20)
    assert lease.lost


def test_each_table_is_waited_for_by_itself(short_waits, locker, engine):
    assert locker.try_acquire("a", ttl=4)
    assert count_waiters(locker) == 0
    WAITERS.drop(engine)
    with pytest.raises(StoreUnavailable, match="celery_dblock_waiters table is missing"):
        count_waiters(locker)
    with pytest.raises(StoreUnavailable, match="celery_dblock_waiters table is missing"):
        locker._acquirer.manager.store.connections.execute(
            "SELECT 1 FROM celery_dblock, celery_dblock_waiters"
        )
    assert locker.try_acquire("b", ttl=4)

    def is_back():
        try:
            return count_waiters(locker) == 0
        except StoreUnavailable:
            return False

    wait_until(is_back)


def test_a_denied_create_is_not_tried_for_every_statement(postgresql):
    url = make_url(postgresql.new_database())
    postgresql.admin(f"ALTER DATABASE {url.database} OWNER TO postgres")
    locker = Locker(url)
    denials = postgresql.process.logs().count("permission denied")
    for _ in range(5):
        with pytest.raises(ConfigurationError, match=r"table is missing.*permission denied"):
            locker.try_acquire("a")
    assert postgresql.process.logs().count("permission denied") == denials + 1
    postgresql.admin(f"ALTER DATABASE {url.database} OWNER TO {url.username}")
    Locker(url).locks()
    assert locker.try_acquire("a")


def test_a_worker_and_its_next_keeper_leave_a_dropped_table_alone(deploy, mysql):
    setup = deploy(url=(url := mysql.new_database()))
    LOCKS.drop(engine := create_engine(url))
    setup.workers[0].keepers()[0].kill()
    setup.job.delay()
    setup.worker.assert_log_exists("unless it is restored")
    assert not inspect(engine).has_table(LOCKS.name)


def use_up_the_space(locker, url):
    fill(url, 3000)
    manager = locker._acquirer.manager
    manager._rows_until_sweep = 10**9  # holds off the sweeps that successful takes bring
    with pytest.raises(TableFull, match="out of space"):
        for number in range(10**5):
            locker.try_acquire(f"{number:04000}", renew=False)
    manager._rows_until_sweep = PURGE_BATCH // 2


def test_a_full_sqlite_file_makes_room_by_itself(sqlite):
    engine = create_engine(url := sqlite.new_database())
    event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA max_page_count = 400"))
    use_up_the_space(locker := Locker(engine), url)
    assert all(locker.try_acquire(f"new{number:03000}", wait=10) for number in range(20))


def test_a_full_tablespace_makes_room_by_itself():
    capped = "--innodb-data-file-path=ibdata1:12M:autoextend:max:12M"
    with MySQL(capped, "--innodb-file-per-table=OFF") as mysql:
        use_up_the_space(locker := Locker(url := mysql.new_database()), url)
        assert all(locker.try_acquire(f"new{number:03000}", wait=20) for number in range(20))
