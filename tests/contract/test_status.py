"""``lock_status`` and the waiters' gauges, on every database."""

import re
import time
from datetime import datetime, timedelta, timezone
from timeit import repeat

import pytest
from celery import Celery
from click.testing import CliRunner
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from sqlalchemy import create_engine, text

from celery_dblock import LockStatus, SingleInstanceTask, Tag, signals, single_instance
from celery_dblock.cli import dblock
from celery_dblock.opentelemetry import instrument
from tests.support.backlog import multiply
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

IDLE = LockStatus([], 0, None, None)


@pytest.fixture
def app(url):
    CliRunner().invoke(dblock, ["--url", url, "migrate"])
    with Celery(broker="memory://", set_as_current=False) as app:
        app.conf.dblock_url = url
        yield app


@pytest.fixture
def declare(app):
    def declare(tag="job:{key}", name="job", **options):
        def job(key, other=0): ...

        return app.task(name=name, shared=False)(single_instance(tag, **options)(job))

    return declare


@pytest.fixture
def gauges(app, monkeypatch):
    for name in ("acquired", "refused", "released", "lost"):
        monkeypatch.setattr(getattr(signals, f"lock_{name}"), "receivers", [])
    instrument(MeterProvider(metric_readers=[reader := InMemoryMetricReader()]), app)
    return lambda: {
        metric.name: {tuple(p.attributes.values()): p.value for p in metric.data.data_points}
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    }


def test_it_shows_the_holders_of_its_own_tag(declare, locker):
    job = declare()
    assert job.lock_status(1) == IDLE
    locker.try_acquire("job:1")
    assert job.lock_status(key=1) == LockStatus(locker.locks(), 0, None, None)
    assert job.lock_status(1).busy
    assert not job.lock_status(2).busy


def test_a_cooldown_is_not_running(app):
    @app.task(base=SingleInstanceTask, lock_min_hold=600, bind=True, shared=False)
    def job(self, task):
        return self.lock_status(task=task)

    during = job.apply([1]).get()
    assert (len(during.running), during.cooldown_until) == (1, None)
    after = job.lock_status(1)
    assert (after.running, after.busy) == ([], True)
    left = after.cooldown_until - datetime.now(timezone.utc)
    assert timedelta(seconds=570) < left <= timedelta(seconds=600)


@pytest.mark.parametrize(("policy", "waiting"), [("skip", 0), ("coalesce", 1)])
def test_a_unique_copy_is_queued_and_not_running(declare, policy, waiting):
    job = declare(unique=True, on_conflict=policy)
    first = job.delay(1)
    job.delay(1)
    assert job.lock_status(1) == LockStatus([], waiting, first.id, None)
    assert job.lock_status(2) == IDLE


def test_a_waiter_counts_once_and_only_until_it_ends(declare, url):
    job = declare(["a:{key}", "b:{other}"], ordered=True)
    job.delay(1, 1), job.delay(1, 2), job.delay(3, 3)
    job.apply_async([1, 1], expires=-1)
    CliRunner().invoke(dblock, ["--url", url, "cancel", job.delay(1, 1).id, "--yes"])
    assert [job.lock_status(*call).waiting for call in ((1, 1), (9, 2), (9, 9))] == [2, 1, 0]


def test_sharing_a_tag_with_other_calls_does_not_make_it_busy(declare, locker):
    edit = declare([Tag("index", shared=True), "document:{key}"])
    read = declare(Tag("index", shared=True), name="read")
    with locker.hold([Tag("index", shared=True), "document:1"]):
        assert [edit.lock_status(key).busy for key in (1, 2)] == [True, False]
        assert len(read.lock_status(1).running) == 1
    with locker.hold("index"):
        assert edit.lock_status(2).busy


def test_it_works_without_the_waiters_table(app, declare, locker, url):
    app.conf.dblock_create_table = False
    locker.try_acquire("job:1")
    with create_engine(url).begin() as connection:
        connection.execute(text("DROP TABLE IF EXISTS celery_dblock_waiters"))
    status = declare(unique=True, on_conflict="coalesce").lock_status(1)
    assert status == LockStatus(locker.locks(), 0, None, None)


def test_gauges_count_waiters_by_task_and_queue_and_return_to_zero(declare, gauges, url):
    assert gauges() == {"dblock.waiters": {(): 0}, "dblock.waiters.oldest_wait": {(): 0}}
    job, began = declare(["a:{key}", "b"], ordered=True), time.monotonic()
    job.delay(1), job.delay(2), job.apply_async([1], queue="slow")
    read = wait_until(lambda: (r := gauges())["dblock.waiters"] != {(): 0} and r)
    assert read["dblock.waiters"] == {("job", "celery"): 2, ("job", "slow"): 1}
    assert 0 < read["dblock.waiters.oldest_wait"]["job", "celery"] < time.monotonic() - began
    CliRunner().invoke(dblock, ["--url", url, "cancel", "*", "--yes"])
    wait_until(lambda: gauges()["dblock.waiters"] == {("job", "celery"): 0, ("job", "slow"): 0})


@pytest.mark.alone
def test_both_stay_quick_with_100_000_waiters(declare, gauges, url):
    job = declare(ordered=True)
    job.delay("many", "x" * 1000), job.delay("one")
    multiply(url, "job:many", 5)
    assert job.lock_status("many").waiting == 100_000
    assert job.lock_status("one").waiting == 1
    assert min(repeat(lambda: job.lock_status("one"), number=1, repeat=20)) < 0.02
    first, *later = repeat(gauges, number=1, repeat=4)
    assert gauges()["dblock.waiters"] == {("job", "celery"): 100_001}
    assert first < 3
    assert min(later) < 0.1


def test_the_documented_autoscaling_query_counts_each_waiter_once(declare, url):
    job = declare(["a:{key}", "b"], ordered=True)
    job.delay(1), job.delay(2), job.apply_async([3], queue="slow")
    (query,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs" / "operating.md").read_text(), re.S)
    with create_engine(url).connect() as connection:
        assert connection.scalar(text(query)) == 2
