import os
import re
import subprocess
import sys

import pytest
import trustme
from celery import Celery
from sqlalchemy import create_engine, inspect, make_url

from celery_dblock import Locker
from tests.frameworks.django_site import APP, entry, tables
from tests.support.processes import ROOT
from tests.support.rows import fill_waiters
from tests.support.servers import PASSWORD, MySQL, PostgreSQL
from tests.support.waiting import wait_until

OURS = ["celery_dblock", "celery_dblock_waiters"]
TAKE = "from celery_dblock import get_locker; assert get_locker().try_acquire('a', renew=False)"


def ours(url):
    return [name for name in tables(url) if "lock" in name]


def held(url, **options):
    return [lock.tag for lock in Locker(url, create_table=False, **options).locks()]


def layout(url):
    engine = create_engine(url)
    see = inspect(engine)
    parts = see.get_columns, see.get_indexes, see.get_pk_constraint, see.get_unique_constraints
    found = repr([part(table) for table in OURS for part in parts])
    engine.dispose()
    return found


@pytest.fixture
def record(redis):
    with Celery(broker=redis.url, backend=redis.url, set_as_current=False) as sender:
        yield lambda name: sender.send_task("shop.record", [name]).get(90)


def test_one_line_is_the_whole_set_up(shop, url, record):
    site = shop(url, CELERY_DBLOCK_CREATE_TABLE=False)
    site.manage("migrate")
    assert ours(url) == OURS
    site.manage("makemigrations", "--check", "--dry-run")
    site.manage("check", "--fail-level", "DEBUG")
    assert "celery_dblock.lock" not in site.manage("dumpdata", "--all")
    site.celery("worker", "-c1")
    assert [record("a"), record("b")] == [1, 2]
    site.run(TAKE)
    assert "a" in held(url)
    assert "\na " in site.dblock("list")


def test_the_documented_tasks_run(shop, postgresql):
    site = shop(postgresql.new_database())
    site.manage("migrate")
    _, *examples = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "django.md").read_text(), re.S)
    order = (
        "from django.db import models\n"
        "class Order(models.Model):\n"
        "    settled = models.BooleanField(default=False)\n"
        "    Meta = type('Meta', (), {'app_label': 'shop'})\n"
        "with connection.schema_editor() as editor: editor.create_model(Order)\n"
    )
    use = "charge(1); settle(Order.objects.create().pk); assert Order.objects.get().settled"
    site.run("\n".join([*examples, order, use]))


def test_migrate_makes_what_workers_make_and_adopts_it_whole(shop, database):
    fresh, used = database.new_database(), database.new_database()
    assert Locker(used).try_acquire("a", ttl=600, renew=False)
    fill_waiters(used, 3)
    before = layout(used), Locker(used).locks(), Locker(used).waiters()
    shop(fresh).manage("migrate", "celery_dblock")
    assert layout(fresh) == before[0]
    for target in ("0001", "zero"):
        shop(used).manage("migrate", "celery_dblock", target)
        assert (layout(used), Locker(used).locks(), Locker(used).waiters()) == before


def test_an_alias_and_a_table_name(shop, sqlite, postgresql):
    default, other = sqlite.new_database(), postgresql.new_database()
    databases = {"default": entry(default), "locks": entry(other)}
    site = shop(
        default, DATABASES=databases, CELERY_DBLOCK_DATABASE="locks", CELERY_DBLOCK_TABLE="my_locks"
    )
    sql = site.manage("sqlmigrate", "celery_dblock", "0001", "--database", "locks")
    assert "CREATE TABLE IF NOT EXISTS my_locks_waiters" in sql
    assert ours(other) == []
    site.manage("migrate")
    site.manage("migrate", "celery_dblock", "--database", "locks")
    assert (ours(default), ours(other)) == ([], ["my_locks", "my_locks_waiters"])
    site.run(TAKE)
    assert held(other, table="my_locks") == ["a"]


def test_a_url_wins(shop, sqlite):
    default, other = sqlite.new_database(), sqlite.new_database()
    site = shop(default, CELERY_DBLOCK_URL=other)
    site.manage("migrate")
    site.run(TAKE)
    assert (ours(default), held(other)) == ([], ["a"])


def test_beat_schedules_the_purge(shop, sqlite):
    site = shop(sqlite.new_database(), CELERY_DBLOCK_PURGE_EVERY=1)
    beat = site.celery("beat", "--schedule", site.folder / "schedule")
    wait_until(lambda: "Sending due task celery_dblock.purge" in beat.logs(), 90)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"CELERY_DBLOCK_DATABASE": "lock"}, "E001) CELERY_DBLOCK_DATABASE is 'lock'"),
        ({"CELERY_DBLOCK_DATABSE": "a"}, "did you mean 'dblock_database'?"),
        ({"CELERY_DBLOCK_TTL": -1}, "E001) dblock_ttl must be"),
        ({"CELERY_DBLOCK_ENGINE_OPTIONS": "a"}, "E001) dblock_engine_options must be"),
        ({"DATABASES": {}}, "E001) DATABASES['default'] uses django.db.backends.dummy"),
        ({"CELERY_DBLOCK_URL": f"oracle://me:{PASSWORD}@db/a"}, "E001) oracle:// cannot hold"),
        ({"CELERY_DBLOCK_URL": "sqlite://", "CELERY_DBLOCK_DATABASE": "default"}, "W001"),
        ({}, "W002"),
    ],
)
def test_the_system_check(shop, sqlite, settings, message):
    only_ours = "--deploy", "--tag", "celery_dblock", "--fail-level", "WARNING"
    output = shop(sqlite.new_database(), **settings).manage("check", *only_ours, status=1)
    assert message in output
    assert PASSWORD not in output


def certificate(folder):
    """A server's key and certificate, the authority that signed it, and one that did not."""
    authority, paths = trustme.CA(), [folder / name for name in ("tls.pem", "ca.pem", "other.pem")]
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(paths[0])
    authority.cert_pem.write_to_path(paths[1])
    trustme.CA().cert_pem.write_to_path(paths[2])
    return map(str, paths)


def check_options(shop, url, record, good, bad, socket):
    site = shop(url, DATABASES={"default": entry(url, OPTIONS=good)})
    site.manage("migrate")
    site.celery("worker", "-c1")
    assert record("a") == 1
    site.settings["DATABASES"] = {"default": entry(url, OPTIONS=bad)}
    output = site.run(TAKE, status=1)
    assert "certificate verify failed" in output.lower()
    assert PASSWORD not in output
    site.settings["DATABASES"] = {"default": entry(url, **socket)}
    site.run(TAKE)


def test_mysql_with_tls_and_a_socket(shop, tmp_path, record):
    pem, ca, other = certificate(tmp_path)
    with MySQL(f"--ssl-cert={pem}", f"--ssl-key={pem}", "--require-secure-transport") as mysql:
        good = {"ssl": {"ca": ca}, "isolation_level": "repeatable read", "client_flag": 0}
        socket = {"HOST": f"{mysql.home}/socket", "PORT": ""}
        check_options(shop, mysql.new_database(), record, good, {"ssl": {"ca": other}}, socket)


def test_postgresql_with_tls_and_a_socket(shop, record):
    server = PostgreSQL("-cssl=on", "-cssl_cert_file=../tls.pem", "-cssl_key_file=../tls.pem")
    pem, ca, other = certificate(server.home)
    os.chmod(pem, 0o600)
    os.chown(pem, server.home.stat().st_uid, -1)
    with server:
        good = {"sslmode": "verify-full", "sslrootcert": ca}
        good |= {"isolation_level": 3, "server_side_binding": True}
        socket = {"HOST": str(server.home), "PASSWORD": ""}  # over TCP, it would need one
        bad = good | {"sslrootcert": other}
        check_options(shop, server.new_database(), record, good, bad, socket)


def test_mysql_from_an_option_file(shop, mysql, tmp_path):
    url = make_url(text := mysql.new_database())
    (options := tmp_path / "my.cnf").write_text(
        f"[client]\ndatabase = {url.database}\nuser = {url.username}\npassword = {PASSWORD}\n"
        f"host = {url.host}\nport = {url.port}\n"
    )
    database = {"ENGINE": entry(url)["ENGINE"], "OPTIONS": {"read_default_file": str(options)}}
    shop(text, DATABASES={"default": database}).run(TAKE)
    assert held(text) == ["a"]


def test_postgresql_with_an_assumed_role(shop, postgresql):
    owner, login = postgresql.new_database(), make_url(postgresql.new_database()).username
    role = make_url(owner).username
    postgresql.admin(f"ALTER ROLE {login} NOINHERIT", f"GRANT {role} TO {login}")
    database = entry(owner, USER=login, OPTIONS={"assume_role": role})
    shop(owner, DATABASES={"default": database}).run(TAKE)
    assert held(owner) == ["a"]


def test_sqlite_by_uri(shop, sqlite):
    url = sqlite.new_database()
    database = entry(url, NAME=f"file:{make_url(url).database}?mode=rwc")
    shop(url, DATABASES={"default": database}).run(TAKE)
    assert held(url) == ["a"]


def test_the_fence(shop, database, sqlite):
    url, bare, used = (database.new_database() for _ in range(3))
    Locker(used).locks()
    others = {"without_tables": bare, "with_tables": used, "sqlite": sqlite.new_database()}
    databases = {alias: entry(its) for alias, its in {"default": url, **others}.items()}
    site = shop(url, DATABASES=databases)
    site.manage("migrate")
    assert "Ran 6 tests" in site.python("-m", "unittest", f"{APP}.fence_cases")


def may_create_databases(database, url):
    user = make_url(url).username
    if isinstance(database, MySQL):
        database.admin(f"GRANT ALL ON `test_{user}%`.* TO {user}")
    elif isinstance(database, PostgreSQL):
        database.admin(f"ALTER ROLE {user} CREATEDB")


def test_the_test_runner_never_reaches_the_real_database(shop, database, url):
    may_create_databases(database, url)
    site = shop(url)
    assert "Ran 6 tests" in site.manage("test", f"{APP}.runner_cases")
    # With no test that needs one, Django makes no test database and keeps the real one's name.
    assert "Ran 1 test" in site.manage("test", f"{APP}.runner_cases.WithoutADatabase")
    assert tables(url) == []


@pytest.mark.parametrize("database", ["postgresql", "sqlite"], indirect=True)
def test_parallel_tests(shop, database, url):
    may_create_databases(database, url)
    assert "Ran 6 tests" in shop(url).manage("test", "--parallel=2", f"{APP}.runner_cases")
    assert tables(url) == []


def test_a_locker_from_before_the_tests_is_refused(shop, postgresql):
    url = postgresql.new_database()
    output = shop(url).run(
        "from celery_dblock import get_locker; locker = get_locker()\n"
        "from django.test.utils import setup_test_environment; setup_test_environment()\n"
        "locker.try_acquire('a')",
        status=1,
    )
    assert "made before the tests began" in output
    assert tables(url) == []


def test_the_locmem_email_backend_is_not_taken_for_a_test_run(shop, sqlite):
    url = sqlite.new_database()
    shop(url, EMAIL_BACKEND="django.core.mail.backends.locmem.EmailBackend").run(
        "import django.test; from django.core import mail; mail.get_connection()\n" + TAKE
    )
    assert held(url) == ["a"]


def test_nothing_else_imports_django():
    code = (
        "import sys; sys.modules['django'] = None  # as if it were not installed\n"
        "import importlib, pkgutil, celery, celery_dblock\n"
        "for module in pkgutil.walk_packages(celery_dblock.__path__, 'celery_dblock.'):\n"
        "    if '.django.' not in module.name and '__main__' not in module.name:\n"
        "        importlib.import_module(module.name)\n"
        "app = celery.Celery(); app.conf.dblock_url = 'sqlite://'\n"
        "assert celery_dblock.get_locker(app).try_acquire('a')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
