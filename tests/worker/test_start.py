"""What a worker, or beat, does as it starts."""

import sys
from pathlib import Path

import pytest
from sqlalchemy import create_engine, make_url, text

from celery_dblock import Locker
from tests.support.deployment import Worker
from tests.support.processes import free_port
from tests.support.rows import fill
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"dblock_url": None}, "dblock_url is not set"),
        ({"dblock_url": "sqlite://"}, "in-memory SQLite"),
        ({"dblock_tll": 5}, "did you mean 'dblock_ttl'"),
        ({"dblock_url": f"redis://:{PASSWORD}@127.0.0.1/0"}, "redis:// cannot hold locks"),
    ],
)
def test_a_worker_refuses_to_start_when_it_could_not_lock(deploy, conf, message):
    worker = deploy(workers=0, url="sqlite://").launch(conf=conf)
    assert wait_until(worker.exit_code) == 1
    assert message in worker.logs()
    assert "Traceback" not in worker.logs()
    assert PASSWORD not in worker.logs()


def test_in_memory_sqlite_serves_a_worker_of_one_process(deploy):
    setup = deploy(url="sqlite://", pool="threads")
    setup.job.delay(gate="gate")
    setup.journal.wait("start")
    setup.job.delay().get(20, propagate=False)
    assert len(setup.journal.events("start")) == 1


@pytest.mark.parametrize(
    ("server", "change", "conf", "message"),
    [
        ("mysql", {"password": "wrong-hunter2"}, {}, "Access denied"),
        ("postgresql", {"database": "absent"}, {}, '"absent" does not exist'),
        ("mysql", {}, {"dblock_create_table": False}, "table is missing"),
    ],
)
def test_a_set_up_that_the_server_refuses_stops_the_worker(
    deploy, request, server, change, conf, message
):
    url = make_url(request.getfixturevalue(server).new_database()).set(**change)
    worker = deploy(workers=0, url=url.render_as_string(False)).launch(conf=conf)
    assert wait_until(worker.exit_code) == 1
    (line,) = [line for line in worker.logs().splitlines() if "celery_dblock" in line]
    assert message in line
    assert "Traceback" not in worker.logs()
    assert "hunter2" not in worker.logs()


def test_a_worker_starts_without_the_waiters_table(deploy, mysql):
    Locker(url := mysql.new_database()).locks()
    setup = deploy(url=url, conf={"dblock_create_table": False})
    assert setup.job.delay().get(20) == "k"


def test_a_worker_starts_in_an_outage_and_shows_the_password_nowhere(deploy, mysql):
    down = make_url(mysql.new_database()).set(port=free_port()).render_as_string(False)
    setup = deploy(url=down, loglevel="DEBUG")
    (keeper,) = setup.workers[0].keepers()
    setup.until_listening()
    (conf,) = setup.app.control.inspect(timeout=20, limit=1).conf().values()
    assert "dblock_url" in conf
    assert "Starting without the lock database" in setup.worker.logs()
    assert "hunter2" not in str(
        (setup.worker.logs(), conf, setup.app.bugreport(), keeper.cmdline())
    )


PROJECT = """
import os, celery, sqlalchemy
app = celery.Celery(broker="memory://")
url = app.conf.dblock_url = os.environ["URL"]
bare = sqlalchemy.make_url(url)._replace(password=None)
passwords = ["wrong", sqlalchemy.make_url(url).password]
print("a project may print as it is imported")

def wrong_at_first():
    return passwords.pop(0) if len(passwords) > 1 else passwords[0]
"""


@pytest.fixture
def project(tmp_path, mysql):
    """Runs the celery command, on an app that only its working directory makes importable."""
    processes = []

    def run(code, *arguments):
        (tmp_path / "proj.py").write_text(PROJECT + code)
        command = [Path(sys.executable).with_name("celery"), "-A", "proj", *arguments]
        env = {"URL": mysql.new_database(), "C_FORCE_ROOT": "1"}
        processes.append(Worker(command, tmp_path / f"{len(processes)}.log", env, cwd=tmp_path))
        return processes[-1]

    yield run
    for process in processes:
        process.destroy()


def test_a_refusal_that_passes_does_not_stop_the_worker(project):
    code = "app.conf.dblock_engine_options = {'connect_args': {'password': wrong_at_first}}"
    wait_until(project(code, "worker", "-Psolo", "-lINFO").ready, 60)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("app.conf.dblock_url = sqlalchemy.create_engine(url)", "dblock_url must be a URL"),
        ("app.conf.dblock_engine_options = {'creator': lambda: 0}", "must be picklable"),
        (
            "import sys, types\n"
            "sys.modules['made_up'] = types.ModuleType('made_up')\n"
            "exec('def connect(): pass', vars(sys.modules['made_up']))\n"
            "app.conf.dblock_engine_options = {'creator': sys.modules['made_up'].connect}",
            "No module named 'made_up'",
        ),
        (
            "app.conf.dblock_url = bare\n"
            "sqlalchemy.event.listen(sqlalchemy.Engine, 'do_connect',"
            " lambda d, r, a, options: options.update(password=passwords[1]))",
            "Access denied",
        ),
    ],
    ids=["engine", "lambda", "unimportable", "global listener"],
)
def test_check_and_the_worker_both_refuse_what_cannot_reach_the_keeper(project, code, message):
    for process in (project(code, "worker", "-Psolo"), project(code, "dblock", "check")):
        assert wait_until(process.exit_code, 60) == 1
        assert message in process.logs()
        assert "Traceback" not in process.logs()


def test_beat_purges_with_no_set_up(deploy, mysql, tmp_path):
    fill(url := mysql.new_database(), 50)
    setup = deploy(url=url, conf={"dblock_purge_every": "0.5", "beat_schedule": {}})
    setup.celery("beat", "-s", tmp_path / "beat")
    with create_engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        wait_until(lambda: connection.scalar(text("SELECT COUNT(*) FROM celery_dblock")) == 0)


def test_a_skipped_task_is_revoked_in_the_event_stream(deploy):
    # On Redis, the receiver would subscribe only once it waits, and could miss an event.
    setup = deploy(arguments=["-E"], broker="rabbitmq")
    assert setup.locker.try_acquire("job:k")
    state = setup.app.events.State()
    with setup.app.connection() as connection:
        receiver = setup.app.events.Receiver(connection, handlers={"*": state.event})
        with receiver.consumer_context(wakeup=False) as (its_connection, *_):
            skipped = setup.job.delay()
            while not any(task.ready for task in state.tasks.values()):
                its_connection.drain_events(timeout=20)
    assert {uuid: task.state for uuid, task in state.tasks.items()} == {skipped.id: "REVOKED"}
