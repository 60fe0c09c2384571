"""What a worker, or beat, does as it starts."""

import pytest
from sqlalchemy import create_engine, make_url, text

from celery_dblock import ConfigurationError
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


def test_a_denied_login_fails_the_task_and_shows_the_password_nowhere(deploy, mysql):
    wrong = make_url(mysql.new_database()).set(password="wrong-hunter2").render_as_string(False)
    setup = deploy(url=wrong, loglevel="DEBUG")
    result = setup.job.delay()
    with pytest.raises(ConfigurationError, match="Access denied"):
        result.get(20)
    (keeper,) = setup.workers[0].keepers()
    (conf,) = setup.app.control.inspect(timeout=20, limit=1).conf().values()
    assert "dblock_url" in conf
    shown = (result.traceback, setup.worker.logs(), conf, setup.app.bugreport(), keeper.cmdline())
    assert "hunter2" not in str(shown)
    assert not setup.journal.events("start")


def test_beat_purges_with_no_set_up(deploy, mysql, tmp_path):
    fill(url := mysql.new_database(), 50)
    setup = deploy(url=url, conf={"dblock_purge_every": "0.5", "beat_schedule": {}})
    setup.celery("beat", "-s", tmp_path / "beat")
    with create_engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        wait_until(lambda: connection.scalar(text("SELECT COUNT(*) FROM celery_dblock")) == 0)


def test_a_skipped_task_is_revoked_in_the_event_stream(deploy):
    setup = deploy(arguments=["-E"])
    assert setup.locker.try_acquire("job:k")
    state = setup.app.events.State()
    with setup.app.connection() as connection:
        receiver = setup.app.events.Receiver(connection, handlers={"*": state.event})
        for _ in receiver.consume(limit=20, timeout=20, wakeup=True):
            if not state.tasks:
                setup.job.delay()
            elif any(task.state == "REVOKED" for task in state.tasks.values()):
                break
        else:
            pytest.fail(f"no task was revoked: {state.tasks}")
