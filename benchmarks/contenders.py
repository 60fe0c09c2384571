"""Each contender, made from a URL, is a context manager factory: ``with lock(tag): ...``."""

import itertools
import os
from contextlib import contextmanager
from datetime import datetime, timedelta

from celery_once.backends import Redis as OnceBackend
from celery_singleton.backends import RedisBackend as SingletonBackend
from sqlalchemy import DateTime, Integer, String, create_engine, delete, text
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column
from sqlalchemy_dlock import create_sadlock

from celery_dblock import Locker

TTL = timedelta(seconds=60)


class Base(DeclarativeBase):
    pass


class RecipeLock(Base):
    __tablename__ = "recipe_locks"
    tag = mapped_column(String(200), primary_key=True)
    expires_at = mapped_column(DateTime, nullable=False)


class ShedLockRow(Base):
    __tablename__ = "shedlock"
    name = mapped_column(String(64), primary_key=True)
    lock_until = mapped_column(DateTime, nullable=False)
    locked_at = mapped_column(DateTime, nullable=False)
    locked_by = mapped_column(String(255), nullable=False)


class Counter(Base):
    __tablename__ = "bare_commits"
    id = mapped_column(Integer, primary_key=True)
    n = mapped_column(Integer, nullable=False)


def create_tables(url):
    engine = create_engine(url)
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(Counter(id=1, n=0))
    engine.dispose()


def bare_commits(url):
    """The floor: the smallest durable write, twice, straight on the driver's cursor."""
    connection = create_engine(url, isolation_level="AUTOCOMMIT").raw_connection()

    @contextmanager
    def lock(_tag):
        connection.cursor().execute("UPDATE bare_commits SET n = n + 1 WHERE id = 1")
        yield
        connection.cursor().execute("UPDATE bare_commits SET n = n + 1 WHERE id = 1")

    return lock


def bare_commits_through_sqlalchemy(url):
    engine = create_engine(url, isolation_level="AUTOCOMMIT")
    write = text("UPDATE bare_commits SET n = n + 1 WHERE id = 1")

    @contextmanager
    def lock(_tag):
        with engine.connect() as connection:
            connection.execute(write)
        yield
        with engine.connect() as connection:
            connection.execute(write)

    return lock


def bare_insert_and_update(url):
    """The least that any lock with a row for each tag must do, on the driver's cursor too."""
    connection = create_engine(url, isolation_level="AUTOCOMMIT").raw_connection()

    @contextmanager
    def lock(_tag):
        key = os.urandom(16).hex()
        connection.cursor().execute(f"INSERT INTO recipe_locks VALUES ('{key}', '2100-01-01')")
        yield
        connection.cursor().execute(
            f"UPDATE recipe_locks SET expires_at = '2000-01-01' WHERE tag = '{key}'"
        )

    return lock


def bare_commit(url):
    """The floor for a lock whose release costs its task nothing."""
    connection = create_engine(url, isolation_level="AUTOCOMMIT").raw_connection()

    @contextmanager
    def lock(_tag):
        connection.cursor().execute(f"REPLACE INTO bare_commits VALUES ({os.getpid()}, {next(n)})")
        yield

    n = itertools.count()
    return lock


def _orm(url, make_way, **engine_options):
    engine = create_engine(url, **engine_options)

    @contextmanager
    def lock(tag):
        with Session(engine) as session, session.begin():
            make_way(session, tag)
            session.add(RecipeLock(tag=tag, expires_at=datetime.now() + TTL))
        yield
        with Session(engine) as session, session.begin():
            session.execute(delete(RecipeLock).where(RecipeLock.tag == tag))

    return lock


def orm_read_then_insert(url):
    def read(session, tag):
        assert session.get(RecipeLock, tag) is None

    return _orm(url, read)


def orm_delete_expired_then_insert(url):
    def delete_expired(session, tag):
        expired = RecipeLock.expires_at < datetime.now()
        session.execute(delete(RecipeLock).where(RecipeLock.tag == tag, expired))

    # At REPEATABLE READ, this recipe's gap locks deadlock between processes.
    isolation = {} if url.startswith("sqlite") else {"isolation_level": "READ COMMITTED"}
    return _orm(url, delete_expired, **isolation)


def shedlock_protocol(url):
    """A conditional update to take, or an insert for a name that is new; an update to release."""
    engine, known = create_engine(url), set()
    insert = text("INSERT INTO shedlock VALUES (:name, :until, :now, 'host')")
    take = text(
        "UPDATE shedlock SET lock_until = :until, locked_at = :now, locked_by = 'host' "
        "WHERE name = :name AND lock_until <= :now"
    )
    release = text("UPDATE shedlock SET lock_until = :now WHERE name = :name")

    @contextmanager
    def lock(tag):
        now = datetime.now()
        with engine.begin() as connection:
            values = {"name": tag, "until": now + TTL, "now": now}
            assert connection.execute(take if tag in known else insert, values).rowcount
        known.add(tag)
        yield
        with engine.begin() as connection:
            connection.execute(release, {"name": tag, "now": now - TTL})

    return lock


def sqlalchemy_dlock(url):
    """A session lock: no row, no commit, and a connection for each holder."""
    connection = create_engine(url).connect()
    return lambda tag: create_sadlock(connection, tag, contextual_timeout=10)


def celery_once_backend(redis_url):
    backend = OnceBackend({"url": redis_url})

    @contextmanager
    def lock(tag):
        backend.raise_or_lock(tag, timeout=60)
        yield
        backend.clear_lock(tag)

    return lock


def celery_singleton_backend(redis_url):
    backend = SingletonBackend(redis_url)

    @contextmanager
    def lock(tag):
        assert backend.lock(tag, "task id", 60)
        yield
        backend.unlock(tag)

    return lock


def dblock(url):
    return Locker(url).hold


ROW_LOCKS = {
    "ShedLock's protocol": shedlock_protocol,
    "ORM: read, insert": orm_read_then_insert,
    "ORM: delete expired, insert": orm_delete_expired_then_insert,
}
