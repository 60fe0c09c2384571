"""The waiters' statements, on every database."""

import os

import pytest

from celery_dblock.db import keys, polling, waiters
from celery_dblock.db.records import Lock
from celery_dblock.db.store import Store
from celery_dblock.waiting.messages import MAX_SIZE
from tests.support.rows import fill_waiters, new_waiter


@pytest.fixture
def call(locker):
    return locker._acquirer.manager.call


def ids(rows):
    return sorted(row.task_id for row in rows)


def test_each_lane_has_one_head_by_priority_and_then_by_arrival(call):
    for new in (
        new_waiter("low", priority=3),
        new_waiter("first"),
        new_waiter("second"),
        new_waiter("elsewhere", queue="side"),
        new_waiter("both", tags=["a", "b"]),
        new_waiter("another tag", tags=["c"]),
    ):
        call(waiters.add, [new])
    assert ids(call(polling.heads, [keys.digest("a")])) == ["both", "elsewhere", "first"]
    assert ids(call(polling.heads, [keys.digest(tag) for tag in "bcd"])) == ["another tag", "both"]
    assert call(polling.any_on, [keys.digest("c")])
    assert not call(polling.any_on, [keys.digest("d")])
    assert len(call(polling.routes)) == 2


def test_a_waiter_is_stored_once_and_comes_back_whole(call, locker):
    text = "ö\t%s'\\\0😀"
    new = new_waiter(text, tags=[text, "b"], message=os.urandom(MAX_SIZE))
    call(waiters.add, [new])
    (before, _) = locker.waiters()
    call(waiters.add, [new._replace(message=b"another delivery")])
    assert locker.waiters()[0] == before
    assert [(info.tag, info.task_id) for info in locker.waiters()] == [("b", text), (text, text)]
    assert call(waiters.fetch, new.attempt)[1] == new.message

    call(Store.mark, {keys.DONE + new.attempt: 60})
    assert call(waiters.fetch, new.attempt) is None
    assert locker.waiters() == []


def test_the_poll_names_the_tags_that_may_be_free_and_sees_endings(call, locker):
    call(waiters.add, [new_waiter(tag, tags=[tag]) for tag in ("held", "free", "revoked")])
    locker.try_acquire(["held", "revoked"])
    found = call(polling.poll, "", ["broker"])
    assert (found.tags, found.ended) == ({keys.digest("free")}, False)

    call(waiters.revoke, ["revoked"])
    call(waiters.add, [new_waiter("expired", tags=["held"], ends_in=0)])
    assert call(polling.poll, "", ["broker"]).ended
    assert not call(polling.poll, "", ["another broker"]).ended
    assert len(call(polling.ended, ["broker"])) == 2
    assert ids(locker.waiters()) == ["free", "held"]


def test_the_poll_pages_through_many_tags(call, url):
    fill_waiters(url, 1500, tags=1500)
    first = call(polling.poll, "", ["broker"])
    second = call(polling.poll, first.go_on_after, ["broker"])
    assert (len(first.tags | second.tags), second.go_on_after) == (1500, "")


@pytest.mark.parametrize(
    "database", ["mysql", pytest.param("mariadb", marks=pytest.mark.debian)], indirect=True
)
def test_finding_the_next_reads_a_few_rows_however_many_wait(database, url, call):
    call(polling.poll, "", ["broker"])
    fill_waiters(url, 20_000)
    database.refresh_statistics(url)
    digests = [Lock.on("tag 0").digest]
    before = database.rows_read()
    (head,) = call(polling.heads, digests)
    assert call(polling.poll, "", ["broker"]).tags
    assert call(polling.any_on, digests)
    assert call(polling.routes)
    assert call(waiters.fetch, head.attempt)
    call(waiters.revoke, [head.task_id])
    call(waiters.remove, [head.attempt])
    assert database.rows_read() - before < 1000
