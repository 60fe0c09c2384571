"""Direct calls, apply() and eager mode."""

import threading
from contextlib import suppress

import pytest
from celery import chain
from celery.exceptions import Ignore

from celery_dblock import (
    ConfigurationError,
    DBLockError,
    LeaseLost,
    LockHeld,
    current_lease,
    get_locker,
    single_instance,
)


def token():
    return current_lease().token


@pytest.fixture
def make(task):
    def make(body=token, task_options=None, **options):
        return task(single_instance(tag="a", **options)(body), **(task_options or {}))

    return make


def test_a_held_tag_refuses_each_kind_of_call(app, make, locker):
    job = make()
    app.conf.task_always_eager = True
    lease = locker.try_acquire("a")
    for call in (
        job,
        job.run,
        lambda: job.apply().get(),
        lambda: chain(job.si(), job.si())().get(),
    ):
        with pytest.raises(LockHeld, match="'a' is held"):
            call()
    assert job.delay().state == "REVOKED"
    lease.release()
    assert lease.token < job() < job.apply().get() < job.delay().get()
    assert locker.locks() == []


def test_a_caller_that_holds_the_tag_reenters_it(make, locker):
    job = make()
    with locker.hold("a") as lease:
        assert job() == job.apply().get() == lease.token
        assert locker.locks()


def test_a_task_may_hold_its_own_tag_again(make, locker):
    def body():
        with locker.hold("a") as lease:
            return lease is current_lease()

    assert make(body).apply().get()


@pytest.mark.parametrize("error", [KeyError, Ignore, SystemExit, KeyboardInterrupt])
def test_no_eager_ending_leaks(make, locker, error):
    def body():
        raise error

    job = make(body)
    for call in (job, lambda: job.apply(throw=True)):
        with suppress(error):
            assert call().state == "IGNORED"
        assert locker.locks() == []


def test_an_eager_retry_passes_its_own_cooldown(make):
    def body(self):
        return self.request.retries or self.retry(countdown=0)

    job = make(body, {"bind": True}, min_hold=600)
    assert job.apply().get() == 1
    assert job.apply().state == "REVOKED"


def test_an_eager_queue_waits_in_place_but_not_forever_for_its_own_process(make, locker):
    job = make(on_conflict="queue", ttl=3)
    lease = locker.try_acquire("a")
    assert isinstance(job.apply().result, LockHeld)
    threading.Timer(0.1, lease.release).start()
    assert job.apply().get() > lease.token


def test_a_lost_lease_stops_a_direct_call(make, locker):
    def body():
        locker.force_release("a")
        for _ in range(3000):
            threading.Event().wait(0.01)
        pytest.fail("it ran on")

    with pytest.raises(LeaseLost, match="'a' was lost"):
        make(body, ttl=5)()


def test_a_task_may_release_early(make, locker):
    def body():
        current_lease().release()
        return locker.locks()

    assert make(body).apply().get() == []


def test_current_lease_raises_outside_a_task(make):
    make()()
    with pytest.raises(DBLockError, match="outside"):
        current_lease()


def test_settings_may_be_text_and_may_change_between_tests(app, make, tmp_path):
    def body():
        return get_locker(app).locks()[0]

    job = make(body)
    app.conf.update(dblock_ttl="90", dblock_create_table="true", dblock_purge_every="None")
    lock = job()
    assert (lock.expires_at - lock.acquired_at).total_seconds() == 90
    app.conf.update(dblock_url=f"sqlite:///{tmp_path}/other.db", dblock_create_table="False")
    with pytest.raises(ConfigurationError, match="table is missing"):
        job()
    app.conf.dblock_url = None
    with pytest.raises(ConfigurationError, match="dblock_url is not set"):
        job()
