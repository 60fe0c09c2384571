import os
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from alembic import command
from alembic.config import Config
from click.testing import CliRunner
from sqlalchemy import create_engine, make_url, text

from celery_dblock import ConfigurationError, Locker, StoreUnavailable
from celery_dblock.cli import dblock
from tests.support.proxy import Proxy
from tests.support.servers import MySQL, PgBouncer, PostgreSQL
from tests.support.waiting import stays_true, wait_until

ALEMBIC_ENV = """
from alembic import context
from sqlalchemy import create_engine
import celery_dblock

with create_engine(context.config.attributes["url"]).connect() as connection:
    context.configure(connection=connection, target_metadata=[celery_dblock.metadata])
    with context.begin_transaction():
        context.run_migrations()
"""


def migrate(url, folder):
    config = Config(str(folder / "alembic.ini"), attributes={"url": url})
    command.init(config, str(folder / "migrations"))
    (folder / "migrations" / "env.py").write_text(ALEMBIC_ENV)
    config = Config(attributes={"url": url})
    config.set_main_option("script_location", str(folder / "migrations"))
    command.revision(config, autogenerate=True)
    command.upgrade(config, "head")
    command.check(config)


def test_alembic_makes_the_table_from_the_metadata(url, tmp_path):
    migrate(url, tmp_path)
    locker = Locker(url, create_table=False)
    assert [bool(locker.try_acquire("a", limit=2)) for _ in range(3)] == [True, True, False]


def test_a_worker_needs_no_ddl_rights(deploy, mysql, tmp_path):
    url = mysql.new_database()
    user = make_url(url).username
    migrate(url, tmp_path)
    mysql.admin(
        f"REVOKE ALL ON {user}.* FROM {user}",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON {user}.celery_dblock TO {user}",
    )
    assert deploy(url=url).job.delay().get(20) == "k"
    with pytest.raises(ConfigurationError, match="command denied"):
        Locker(url, table="another").try_acquire("a")


def test_tls_is_used_and_verified(deploy, tmp_path):
    authority, stranger = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    stranger.cert_pem.write_to_path(other_ca := tmp_path / "other.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    with MySQL(f"--ssl-cert={cert}", f"--ssl-key={key}", "--require-secure-transport") as mysql:
        url = mysql.new_database()
        conf = {"dblock_engine_options": {"connect_args": {"ssl": {"ca": str(ca)}}}}
        assert deploy(url=url, conf=conf).job.delay().get(20) == "k"
        context = ssl.create_default_context(cafile=other_ca)
        with pytest.raises(ConfigurationError, match=r"(?i)certificate verify failed"):
            Locker(url, engine_options={"connect_args": {"ssl": context}}).locks()


@pytest.mark.debian
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_pgbouncer_in_transaction_mode(deploy, postgresql, driver):
    direct = make_url(postgresql.new_database())
    with PgBouncer(direct) as bouncer:
        url = direct.set(port=bouncer.port, drivername=f"postgresql+{driver}").render_as_string(
            False
        )
        setup = deploy({"on_conflict": "queue"}, url=url)
        assert [result.get(30) for result in [setup.job.delay() for _ in range(10)]] == ["k"] * 10
        with setup.locker.hold("a", ttl=3) as lease, ThreadPoolExecutor(4) as threads:
            tags = map(str, range(60))
            assert all(threads.map(setup.locker.try_acquire, tags))
            assert stays_true(lambda: not lease.lost, 4)
            with create_engine(url).begin() as connection:
                lease.fence(connection)
                assert connection.scalar(text("SHOW lock_timeout")) == "0"  # nothing leaked


@pytest.mark.parametrize(
    ("connect_args", "expected"), [({}, {"INSERT", "UPDATE"}), ({"prepare_threshold": None}, set())]
)
def test_postgresql_prepares_only_the_take_and_the_release(postgresql, connect_args, expected):
    locker = Locker(postgresql.new_database(), engine_options={"connect_args": connect_args})
    for _ in range(10):
        with locker.hold("a"):
            assert locker.locks()
            assert not locker.waiters()
    connections = locker._acquirer.manager.store.connections
    prepared = {
        statement.split()[0]
        for connection in connections._idle
        for (statement,) in connection.execute("SELECT statement FROM pg_prepared_statements")
    }
    assert prepared == expected


def check(url):
    return CliRunner().invoke(dblock, ["--url", url, "check"], catch_exceptions=False)


def test_a_server_with_innodb_read_only_is_read_only():
    with MySQL() as mysql:
        url = mysql.new_database()
        assert Locker(url).try_acquire("a", ttl=600, renew=False)
        mysql.admin("SHUTDOWN")
        wait_until(lambda: mysql.process.exit_code() is not None)
        mysql.arguments = ["--innodb-read-only"]
        mysql.start()
        with pytest.raises(StoreUnavailable, match="read-only"):
            Locker(url).locks()
        with pytest.raises(StoreUnavailable, match=r"(?i)read.only"):
            Locker(url).try_acquire("b")
        assert "innodb_read_only is ON" in check(url).output


def test_check_warns_where_rows_cannot_be_locked(mysql):
    Locker(url := mysql.new_database()).locks()
    mysql.admin(f"ALTER TABLE {make_url(url).database}.celery_dblock ENGINE = MyISAM")
    output = check(url).output
    assert "fence() does not hold" in output
    assert "SKIP LOCKED does not hold" in output


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_one_broken_tls_handshake_is_a_passing_fault(driver):
    """libpq then tries plaintext, which this server refuses as if the set-up were wrong."""
    server = PostgreSQL("-cssl=on", "-cssl_cert_file=../tls.pem", "-cssl_key_file=../tls.pem")
    issued = trustme.CA().issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(pem := server.home / "tls.pem")
    (rules := server.home / "hba").write_text(
        "local all all trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n"
    )
    pem.chmod(0o600)
    os.chown(pem, server.home.stat().st_uid, -1)
    server.arguments += (f"-chba_file={rules}",)
    with server, Proxy(server.new_database().replace("psycopg", driver)) as proxy:
        locker = Locker(proxy.url)
        proxy.lose_reply_to(b"\x16\x03\x01")  # the start of a TLS ClientHello
        with pytest.raises(StoreUnavailable, match=r"pg_hba\.conf"):
            locker.locks()
        assert locker.try_acquire("a")
