"""Lists of tags and shared tags, on every database."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, text

from celery_dblock import ConfigurationError, LeaseLost, Locker, LockHeld, StoreUnavailable, Tag
from tests.support.journal import Journal
from tests.support.waiting import stays_true, wait_until

SHARED = Tag("index", shared=True)


def held(locker):
    return [lock.tag for lock in locker.locks()]


def test_a_list_is_held_whole_or_not_at_all(locker):
    with locker.hold(["b", "a", "b", Tag("c", limit=2)]) as lease:
        assert (lease.tag, lease.token) == ("b", lease.tokens["b"])
        assert lease.tokens == {lock.tag: lock.token for lock in locker.locks()}
        assert locker.try_acquire(["d", "a"]) is None
        assert held(locker) == ["a", "b", "c"]
        with locker.hold("a") as inner:
            assert inner is lease
    assert held(locker) == []


def test_a_hundred_tags_are_renewed_together_and_lost_together(locker, url):
    lease = locker.try_acquire([str(number) for number in range(100)], ttl=3)
    assert stays_true(lambda: not lease.lost, 3.5)
    locker.force_release("57")
    with create_engine(url).connect() as connection, pytest.raises(LeaseLost):
        lease.fence(connection)
    wait_until(lambda: lease.lost)
    lease.release()
    assert held(locker) == []


@pytest.mark.parametrize(
    ("tags", "cause"),
    [([], "empty"), (["a", 1], "must be text"), ([str(n) for n in range(101)], "up to 100")],
)
def test_a_wrong_list_is_named(tags, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Locker("sqlite://").try_acquire(tags)


@pytest.mark.parametrize("limit", [1, 3])
def test_sharers_and_plain_holders_exclude_each_other_with_rising_tokens(locker, limit):
    sharers = [locker.try_acquire(SHARED) for _ in range(3)]
    assert held(locker) == ["index"] * 3
    for sharer in sharers:
        with pytest.raises(LockHeld, match="'index' is held"), locker.hold("index", limit=limit):
            pass
        sharer.release()
    plain = [locker.try_acquire("index", limit=limit) for _ in range(limit)]
    for lease in sorted(plain, key=lambda lease: lease.token % limit):  # slot 0 goes first
        assert locker.try_acquire(SHARED) is None
        lease.release()
    tokens = [lease.token for lease in (*sharers, *plain)]
    assert tokens == sorted(set(tokens))
    assert locker.try_acquire(SHARED).token > plain[0].token


def test_a_lapsed_sharer_is_passed_but_not_between_its_fence_and_its_commit(locker, url):
    locker.locks()  # creating the table must not use up the lease
    stale = locker.try_acquire(SHARED, ttl=3, renew=False)
    with create_engine(url).begin() as connection:
        stale.fence(connection)
        wait_until(lambda: not locker.locks())
        with pytest.raises(StoreUnavailable, match="open transaction"):
            locker.try_acquire("index")
    assert locker.try_acquire("index")


def test_a_purge_removes_what_sharers_leave_behind(locker, url):
    locker.try_acquire(Tag("over", shared=True)).release()
    live = locker.try_acquire(SHARED)
    engine = create_engine(url, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        for _ in range(2):
            connection.execute(text("UPDATE celery_dblock SET acquired_at = 0, held_until = 0"))
            connection.execute(text("UPDATE celery_dblock SET expires_at = 0 WHERE ttl = 0"))
            locker.purge()
        assert set(connection.scalars(text("SELECT tag FROM celery_dblock"))) == {"index"}
    assert not live.lost
    assert locker.try_acquire("index") is None


def test_a_seeded_mix_of_contenders_never_overlaps(url, tmp_path):
    journal, inside, have_met = Journal(tmp_path), set(), threading.Event()
    Locker(url).locks()

    def contend(seed):
        locker, dice = Locker(url), random.Random(seed)
        for _ in range(25):
            kinds = {
                tag: dice.choice(["plain", "shared", "limit"])
                for tag in dice.sample("abc", dice.randint(1, 2))
            }
            tags = [
                Tag(t, limit=1 + (k == "limit"), shared=k == "shared") for t, k in kinds.items()
            ]
            with locker.hold(tags, wait=60):
                journal.write("start", kinds=kinds)
                inside.add(seed)
                if len(inside) > 1:
                    have_met.set()
                have_met.wait(0.5)  # a commit may take far longer than the 2 ms below
                time.sleep(0.002)
                inside.remove(seed)
                journal.write("end", kinds=kinds)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(contend, range(6)))
    holders = {tag: [] for tag in "abc"}
    for event in journal.events():
        for tag, kind in event.kinds.items():
            (holders[tag].append if event.kind == "start" else holders[tag].remove)(kind)
            kinds = holders[tag]
            assert set(kinds) <= {"shared"} or ("shared" not in kinds and len(kinds) <= 2)
            assert kinds.count("plain") <= 1
    assert journal.most_at_once() > 1
