import json
import os
import re
import subprocess
import sys
from datetime import datetime

import pytest
from celery import Celery
from click.testing import CliRunner
from sqlalchemy import create_engine, inspect, make_url, text

from celery_dblock import Locker, LockInfo, single_instance
from celery_dblock.cli import dblock
from tests.support.processes import free_port
from tests.support.rows import fill
from tests.support.servers import PASSWORD


def run(url, *arguments, typed=None):
    return CliRunner().invoke(
        dblock, ["--url", str(url), *arguments], typed, catch_exceptions=False
    )


def test_list_aligns_filters_and_escapes(url, locker):
    for tag in ("order:1", "order:注文", "evil\x1b[2J\n\u202e"):
        locker.try_acquire(tag, ttl=4000)
    heading, evil, plain, wide = run(url, "list").output.splitlines()
    assert re.split(" {2,}", heading) == ["TAG", "TASK", "HOLDER", "HELD FOR", "EXPIRES IN"]
    assert evil.startswith(r"evil\x1b[2J\n\u202e  ")
    assert heading.index("TASK") == plain.index(" - ") + 1 == wide.index(" - ") + 3
    assert plain.endswith("1h06m")
    for pattern in ("order:*", "rder"):
        locks = json.loads(run(url, "list", pattern, "--json").output)
        assert [lock["tag"] for lock in locks] == ["order:1", "order:注文"]
    times = {name: datetime.fromisoformat(locks[0][name]) for name in ("acquired_at", "expires_at")}
    assert LockInfo(**locks[0] | times) == locker.locks()[1]
    assert run(url, "list", "absent").output == "Nothing is held.\n"


def test_list_shows_every_page(mysql):
    fill(url := mysql.new_database(), 30_000, live=True)
    assert len(set(run(url, "list").output.splitlines())) == 30_001


def test_release_shows_the_holder_and_asks(url, locker):
    locker.try_acquire("a")
    declined = run(url, "release", "a", typed="n\n")
    assert (declined.exit_code, len(locker.locks())) == (1, 1)
    assert f":{locker.locks()[0].pid}" in declined.output
    assert run(url, "release", "a", "--force", typed="y\n").exit_code == 0
    assert "is not held" in run(url, "release", "a", "--yes").output


def test_release_leaves_a_locker_its_lock_and_says_what_to_do(url, locker):
    lease = locker.try_acquire("a", ttl=10)
    result = run(url, "release", "a", "--yes")
    assert result.exit_code == 1
    assert f":{os.getpid()}, which has not stopped" in result.output
    assert "--force" in result.output
    assert [lock.token for lock in locker.locks()] == [lease.token]


def test_release_waits_for_the_lease_of_a_vanished_holder(sqlite):
    locker = Locker(url := sqlite.new_database())
    lease = locker.try_acquire("a", ttl=5, renew=False)
    assert run(url, "release", "a", "--yes").exit_code == 0
    assert lease.lost


def test_release_spares_a_holder_that_was_not_shown(url, locker, monkeypatch):
    first = locker.try_acquire("a")
    monkeypatch.setattr(
        "click.confirm", lambda *_, **__: first.release() or locker.try_acquire("a")
    )
    assert "has gone" in run(url, "release", "a", "--force").output
    assert len(locker.locks()) == 1


def test_list_finds_a_task_by_name_and_release_ends_its_cooldown_and_reservation(url):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.dblock_url = url

    @app.task(name="shop.tasks.charge", shared=False)
    @single_instance(tag="acct:{number}", min_hold=600, unique=True)
    def charge(number): ...

    charge.apply([1])
    charge.delay(1)
    for pattern in ("shop.tasks.charge", "*.charge"):
        listed = run(url, "list", pattern).output
        assert re.findall(r"(acct:1) .* \((\w+)\)", listed) == [
            ("acct:1", "cooldown"),
            ("acct:1", "unique"),
        ]
    assert run(url, "release", "acct:1", "--yes").exit_code == 0
    assert not charge.lock_status(1).busy


def test_schema_is_the_table_that_locks_need_and_looking_creates_none(url):
    assert "table is missing" in run(url, "list").output
    engine = create_engine(url)
    assert inspect(engine).get_table_names() == []
    with engine.begin() as connection:
        for statement in run(url, "schema").output.split(";")[:-1]:
            connection.execute(text(statement))
    assert Locker(url, create_table=False).try_acquire("a")
    fill(url, 3)
    assert run(url, "purge").output == "Purged 3 row(s).\n"


def test_check_passes_on_a_sound_server(url):
    result = run(url, "check")
    assert result.exit_code == 0
    assert "round trip" in result.output
    assert result.output.count("warning") == url.startswith("sqlite")


def test_check_reports_weak_settings_and_missing_rights(mysql):
    url = mysql.new_database("CREATE, SELECT, INSERT, UPDATE")
    mysql.admin("SET GLOBAL innodb_flush_log_at_trx_commit = 2")
    try:
        weak = run(url, "check")
        mysql.admin("SET GLOBAL read_only = ON")
        read_only = run(url, "check")
    finally:
        mysql.admin("SET GLOBAL innodb_flush_log_at_trx_commit = 1, GLOBAL read_only = OFF")
    assert weak.exit_code == read_only.exit_code == 1
    assert "innodb_flush_log_at_trx_commit is 2" in weak.output
    assert "DELETE command denied" in weak.output
    assert "read_only is ON" in read_only.output


@pytest.mark.parametrize("command", [["list"], ["release", "a"], ["purge"], ["check"]])
def test_an_error_is_one_line_without_the_password(postgresql, command):
    down = make_url(postgresql.new_database()).set(port=free_port()).render_as_string(False)
    for url in (down, f"what://app:{PASSWORD}@db/x"):
        result = run(url, *command)
        assert result.exit_code == 1
        assert len(result.output.splitlines()) == 1
        assert PASSWORD not in result.output


def test_celery_runs_the_commands_with_the_apps_settings(tmp_path):
    url = f"sqlite:///{tmp_path}/locks.db"
    (tmp_path / "proj.py").write_text(
        f"import celery\napp = celery.Celery()\n"
        f"app.conf.update(dblock_url={url!r}, dblock_table='t')"
    )
    Locker(url, table="t").try_acquire("the tag")
    command = [sys.executable, "-m", "celery", "-A", "proj", "dblock", "list"]
    assert "the tag" in subprocess.check_output(command, cwd=tmp_path, text=True)
