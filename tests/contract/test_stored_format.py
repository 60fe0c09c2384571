"""Tables as releases wrote them. Do not update these to follow the code: migrate instead."""

from datetime import datetime, timezone

from sqlalchemy import create_engine, text

from celery_dblock import LockInfo, WaiterInfo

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


WAITERS = """CREATE TABLE celery_dblock_waiters (
    attempt VARCHAR(32) {collation}, lane VARCHAR(57) {collation}, tag_key VARCHAR(32),
    route VARCHAR(32) {collation},
    broker VARCHAR(32), task_key VARCHAR(32), series VARCHAR(32), tag TEXT, task_id TEXT,
    task_name TEXT, queue TEXT, policy TEXT, locks TEXT, stamps TEXT, priority SMALLINT,
    resumes SMALLINT, since BIGINT, sent_at BIGINT, due_at BIGINT, ends_at BIGINT, ending TEXT,
    message {binary}, PRIMARY KEY (attempt, lane))"""
WAITER = """INSERT INTO celery_dblock_waiters VALUES ('bac1d8728166050cc5458cd57c86a83a',
    '850f7dc43910ff890f8879c0ed26fe69a1e16a94a18ebeb8a4bcfe57d',
    '850f7dc43910ff890f8879c0ed26fe69', '4bcfe57dc5d04e9d600e7a78dcfc4685',
    '0d6e4079e36703ebd37c00722f5891d2', 'eb66c623572f8a2a5167ce017dee0541', '', :tag, 'id-1',
    'shop.post', 'celery', 'ordered', :locks, '', 0, 0, 1700000000000000, 1700000000000000,
    1700000000000000, 4611686018427387904, 'expired', :message)"""
MESSAGE = (
    b'{"content_type": "application/json", "content_encoding": "utf-8", "headers": {"lang": "py", '
    b'"task": "shop.post", "id": "id-1", "dblock": "{\\"attempt\\": '
    b'\\"bac1d8728166050cc5458cd57c86a83a\\"}"}, "properties": {"delivery_mode": 2}, '
    b'"exchange": "", "routing_key": "celery"}\n[[7], {}, {}]'
)


def test_a_stored_waiter_still_runs(url, deploy):
    with create_engine(url).begin() as connection:
        types = ('COLLATE "C"', "BYTEA") if url.startswith("postgres") else ("", "BLOB")
        ddl = WAITERS.format(collation=types[0], binary=types[1])
        connection.execute(text(ddl + " CHARSET ascii COLLATE ascii_bin" * url.startswith("m")))
        locks = "850f7dc43910ff890f8879c0ed26fe69:lock:0 1"
        connection.execute(text(WAITER), {"tag": r"caf\xe9", "locks": locks, "message": MESSAGE})
    conf = {"dblock_broker_name": "main", "task_default_queue": "celery"}
    setup = deploy(tasks={"shop.post": {}}, url=url, conf=conf, workers=0)
    since = datetime(2023, 11, 14, 22, 13, 20, tzinfo=timezone.utc)
    assert setup.locker.waiters() == [WaiterInfo("café", "id-1", "shop.post", since, since, True)]
    setup.start()
    assert setup.journal.wait("start", id="id-1").n == 7
