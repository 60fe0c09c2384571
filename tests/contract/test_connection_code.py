"""Password functions, creators and listeners, and timeouts under greenlets."""

import subprocess
import sys
import time

import pytest
from sqlalchemy import create_engine, event, make_url

from celery_dblock import ConfigurationError, Locker, StoreUnavailable
from tests.support.credentials import connect, token_options
from tests.support.databases import REMOTE
from tests.support.processes import ROOT
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD

every_server = pytest.mark.parametrize("database", REMOTE, indirect=True)


@every_server
def test_a_password_function_is_asked_for_each_connection_and_never_shown(url, tmp_path):
    (token := tmp_path / "token").write_text("expired-token")
    locker = Locker(make_url(url)._replace(password=None), engine_options=token_options(token))
    with pytest.raises(ConfigurationError, match=r"Access denied|authentication failed"):
        locker.try_acquire("a")
    token.write_text(make_url(url).username)  # which the server's refusal repeats
    with pytest.raises(ConfigurationError, match=r"user .\*\*\*"):
        locker.try_acquire("a")
    token.unlink()
    with pytest.raises(StoreUnavailable, match="FileNotFoundError"):
        locker.try_acquire("a")
    token.write_text(PASSWORD)
    assert locker.try_acquire("b")


def test_a_password_function_that_hangs_is_an_error_in_bounded_time(mysql, tmp_path):
    (token := tmp_path / "token").write_text("hang")
    locker = Locker(mysql.new_database(), engine_options=token_options(token))
    with pytest.raises(StoreUnavailable, match="connecting took over 8 s"):
        locker.locks()
    (tmp_path / "next").write_text(PASSWORD)
    (tmp_path / "next").replace(token)
    assert locker.try_acquire("a")


def test_a_worker_follows_a_rotating_token(deploy, mysql, tmp_path):
    url = make_url(mysql.new_database())
    (token := tmp_path / "token").write_text(PASSWORD)
    with Proxy(url._replace(password=None)) as proxy:
        setup = deploy(url=proxy.url, builder="tests.support.credentials:build")
        assert setup.job.delay().get(20) == "k"
        mysql.admin(f"ALTER USER {url.username} IDENTIFIED BY 'second-token'")
        token.write_text("second-token")
        proxy.reset_connections()
        assert setup.job.delay(key="next").get(20) == "next"


@pytest.mark.parametrize("failure", [OSError, RuntimeError, ValueError])
@every_server
def test_a_creator_that_raises_is_a_passing_fault(url, failure):
    failures = [failure(f"no tunnel for {url}")]

    def creator():
        if failures:
            raise failures.pop()
        return connect(url)

    locker = Locker(url, engine_options={"creator": creator})
    with pytest.raises(StoreUnavailable, match=f"{failure.__name__}: no tunnel") as caught:
        locker.try_acquire("a")
    assert PASSWORD not in str(caught.value)
    assert caught.value.__context__ is None
    assert locker.try_acquire("a")


@every_server
def test_a_creators_connection_has_a_timeout_too(url):
    with Proxy(url) as proxy:
        locker = Locker(proxy.url, engine_options={"creator": lambda: connect(proxy.url)})
        assert locker.locks() == []
        proxy.lose_reply_to(b"SELECT CONCAT_WS", reset=False)
        assert locker.locks() == []
        assert proxy.replies_lost == 1


@every_server
def test_a_listener_added_later_runs_and_our_timeouts_stay_ours(url):
    engine = create_engine(make_url(url).set(password="stale"))
    locker = Locker(engine)
    timeouts = []

    @event.listens_for(engine, "do_connect")
    def give_password(_dialect, _record, _args, options):
        timeouts.append(options.get("connect_timeout"))
        options["passwd" if "passwd" in options else "password"] = PASSWORD

    Locker(engine.execution_options(logging_token="same dialect"))
    assert locker.locks() == []
    engine.connect().close()
    assert timeouts == [4, None]


@every_server
def test_an_unknown_charset_is_named(url):
    with pytest.raises(ConfigurationError, match=r"nope|charset"):
        Locker(make_url(url).update_query_string("charset=nope")).locks()


GREEN = """
import sys
if sys.argv[1] == "gevent":
    from gevent import monkey
    monkey.patch_all()
else:
    import eventlet
    eventlet.monkey_patch()
from celery_dblock import Locker, StoreUnavailable

locker = Locker(sys.argv[2])
print(locker.locks(), flush=True)
input()
try:
    locker.locks()
except StoreUnavailable:
    print("gave up")
"""


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_a_silent_postgresql_is_an_error_under_greenlets(postgresql, library, driver):
    url = make_url(postgresql.new_database()).set(drivername=f"postgresql+{driver}")
    with Proxy(url) as proxy:
        command = [sys.executable, "-c", GREEN, library, proxy.url]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
            try:
                assert process.stdout.readline() == "[]\n"
                proxy.dropping = True  # for the statement, and then for the new connection
                began = time.monotonic()
                assert process.communicate("\n", timeout=30)[0] == "gave up\n"
                assert time.monotonic() - began < 16
            finally:
                process.kill()
