"""A table as release 0.1 wrote it. Do not update this to follow the code: migrate instead."""

from datetime import datetime, timezone

from sqlalchemy import create_engine, text

from celery_dblock import LockInfo

TABLE = """CREATE TABLE celery_dblock (
    lock_key VARCHAR(80) {collation} PRIMARY KEY, owner VARCHAR(32) NOT NULL, tag TEXT NOT NULL,
    host TEXT NOT NULL, task_id TEXT NOT NULL, task_name TEXT NOT NULL, token BIGINT NOT NULL,
    pid BIGINT NOT NULL, ttl BIGINT NOT NULL, finishing SMALLINT NOT NULL,
    acquired_at BIGINT NOT NULL, expires_at BIGINT NOT NULL, held_until BIGINT NOT NULL)"""
ROW = """INSERT INTO celery_dblock VALUES (:key, 'abc', :tag, 'web-1', 'id-1', 'shop.settle',
    4000000000000000, 7, 60000000, 0, 1700000000000000, 4102444800000000, 1700000000000000)"""


def test_a_stored_lock_still_holds(url, locker):
    with create_engine(url).begin() as connection:
        collation = 'COLLATE "C"' if url.startswith("postgres") else ""
        connection.execute(text(TABLE.format(collation=collation)))
        key = "850f7dc43910ff890f8879c0ed26fe69:lock:0"
        connection.execute(text(ROW), {"key": key, "tag": r"caf\xe9"})
    since = datetime(2023, 11, 14, 22, 13, 20, tzinfo=timezone.utc)
    until = datetime(2100, 1, 1, tzinfo=timezone.utc)
    assert locker.locks() == [
        LockInfo("café", 4 * 10**15, "web-1", 7, "id-1", "shop.settle", since, until)
    ]
    assert locker.try_acquire("café") is None
    assert locker.force_release("café")
    assert locker.try_acquire("café").token == 4 * 10**15 + 1
