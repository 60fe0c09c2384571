import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine, make_url, text

from celery_dblock import ConfigurationError, Locker
from tests.support.servers import MySQL, PgBouncer
from tests.support.waiting import stays_true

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
        with setup.locker.hold("a", ttl=1.5) as lease, ThreadPoolExecutor(4) as threads:
            tags = map(str, range(60))
            assert all(threads.map(setup.locker.try_acquire, tags))
            assert stays_true(lambda: not lease.lost, 2)
            with create_engine(url).begin() as connection:
                lease.fence(connection)
                assert connection.scalar(text("SHOW lock_timeout")) == "0"  # nothing leaked
