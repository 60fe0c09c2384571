"""Each recipe in docs/migrating.md does what the plugin that it replaces does."""

import pytest

from celery_dblock import LockHeld
from celery_dblock.db.store import Store
from celery_dblock.tasks.apps import acquirer_of
from tests.support.waiting import wait_until


@pytest.fixture
def setup(deploy):
    setup = deploy(builder="tests.support.recipes:build", workers=0)
    acquirer_of(setup.app).manager.call(Store.create_tables)
    return setup


@pytest.mark.parametrize(
    ("name", "args", "alike", "unlike"),
    [("invoice", [1], [1], [2]), ("add", [1, 2], [1, 3], [2, 2]), ("sync", ["a"], ["a"], ["b"])],
)
def test_a_duplicate_is_not_sent_while_a_copy_is_queued_or_running(
    setup, name, args, alike, unlike
):
    task = setup.task(f"recipes.{name}")
    first, while_queued = task.delay(*args), task.delay(*alike)
    setup.start()
    setup.journal.wait("start")
    while_running, other = task.delay(*alike), task.delay(*unlike)
    sends = first, while_queued, while_running, other
    assert [send.deduplicated for send in sends] == [False, True, True, False]
    assert first.id == while_queued.id == while_running.id
    setup.journal.open_gate()
    first.get(30), other.get(30)
    task.delay(*args).get(30)
    assert sorted(event.args for event in setup.journal.events("start")) == [args, args, unlike]


def test_unlock_before_run_drops_sends_only_while_a_copy_is_queued(setup):
    refresh = setup.task("recipes.refresh")
    queued = {refresh.delay("home").id for _ in range(10)}
    setup.start()
    assert {setup.journal.wait("start").id} == queued
    wait_until(lambda: not refresh.lock_status("home").busy)
    overlapping = refresh.delay("home")
    assert setup.journal.wait("start", 2).id == overlapping.id
    wait_until(lambda: not refresh.lock_status("home").busy)
    behind = {refresh.delay("home").id for _ in range(10)}  # both of the worker's slots are taken
    setup.journal.open_gate()
    assert {setup.journal.wait("start", 3).id} == behind
    assert refresh.AsyncResult(*behind).get(30) is None
    assert not refresh.lock_status("home").waiting
    assert (setup.journal.count("start"), setup.journal.most_at_once()) == (3, 2)


def test_flask_celery_helper_passes_no_self_and_fails_a_second_copy(setup):
    rebuild = setup.task("recipes.rebuild")
    setup.start()
    first = rebuild.delay("books")
    assert setup.journal.wait("start").args == ["books"]
    with pytest.raises(LockHeld):
        rebuild.delay("films").get(30)
    setup.journal.open_gate()
    assert first.get(30) is None
