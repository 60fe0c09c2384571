"""What an operator sees of a live worker, and can do to it."""

import re
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from celery_dblock.cli import dblock
from tests.support.processes import is_alive
from tests.support.waiting import wait_until


def release(setup, *arguments):
    return CliRunner().invoke(dblock, ["--url", setup.app.conf.dblock_url, "release", *arguments])


@pytest.mark.parametrize(
    ("pool", "how"), [("prefork", "sleep"), ("prefork", "gil"), ("threads", "nap")]
)
def test_release_returns_once_the_holder_has_ended_for_good(deploy, pool, how):
    setup = deploy(
        {"ttl": 12, "min_hold": 600, "unique": True}, task={"autoretry": True}, pool=pool
    )
    hung = setup.job.delay(seconds=100, how=how)
    holder = psutil.Process(setup.journal.wait("start").pid)
    assert release(setup, "job:k", "--yes").exit_code == 0
    assert setup.journal.count("end") or not is_alive(holder)
    assert not setup.job.lock_status().busy
    wait_until(lambda: hung.state == "REVOKED")
    assert setup.job.delay().get(30) == "k"
    assert setup.journal.count("start") == 2


def test_release_frees_a_task_that_continues_only_by_force(deploy):
    setup = deploy({"ttl": 6, "on_lost": "continue"})
    result = setup.job.delay(gate="gate")
    setup.journal.wait("start")
    refused = release(setup, "job:k", "--yes")
    assert (refused.exit_code, setup.held()) == (1, ["job:k"])
    assert "on_lost='continue'" in refused.output
    assert (release(setup, "job:k", "--yes", "--force").exit_code, setup.held()) == (0, [])
    setup.journal.open_gate()
    assert result.get(30) == "k"


def test_status_follows_a_task_from_waiting_to_running(deploy):
    setup = deploy({"on_conflict": "queue"}, task={"acks_late": True})
    lease = setup.locker.try_acquire("job:k")
    results = [setup.job.delay(gate="gate") for _ in range(3)]
    wait_until(lambda: setup.job.lock_status().waiting == 3)
    lease.release()
    started = setup.journal.wait("start")
    status = setup.job.lock_status()
    assert ([lock.task_id for lock in status.running], status.waiting) == ([started.id], 2)
    setup.journal.open_gate()
    assert [result.get(30) for result in results] == ["k"] * 3
    wait_until(lambda: not setup.job.lock_status().busy)


def test_a_long_hold_gets_one_warning_in_each_period(deploy):
    lock = {"tag": ["job:{key}", "other"], "unique": True}
    setup = deploy(lock, conf={"dblock_warn_after": 2}, loglevel="WARNING")
    result = setup.job.delay(gate="gate")
    warning = rf"WARNING.*'job:k' is held by job\[{result.id}\] on .* for (\d+) s"
    logs = wait_until(lambda: len(re.findall(warning, log := setup.workers[0].logs())) > 1 and log)
    ages = [int(age) for age in re.findall(warning, logs)]
    assert logs.count("is held by") == len({age // 2 for age in ages} - {0}) == len(ages)


def test_auto_instrumentation_traces_the_task_and_not_the_keeper(deploy):
    setup = deploy({"ttl": 5, "on_conflict": "queue"}, workers=0)
    programs = Path(sys.executable).parent
    worker = setup.deployment.celery(
        *("worker", "-P", "solo", "-l", "INFO"),
        prefix=[programs / "opentelemetry-instrument"],
        env={
            "OTEL_TRACES_EXPORTER": "console",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
            "PYTHONUNBUFFERED": "1",
        },
    )
    wait_until(lambda: " ready." in worker.logs(), 90)
    at_start = len(worker.logs())
    assert setup.job.delay(seconds=1).get(30) == "k"
    wait_until(lambda: '"run/job"' in worker.logs())
    assert "db.statement" not in worker.logs()[at_start:]
