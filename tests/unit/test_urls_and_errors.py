import pickle
import subprocess
import sys

import pytest
from celery import Celery
from sqlalchemy import create_engine

import celery_dblock
from celery_dblock import ConfigurationError, Locker
from celery_dblock.db.urls import normalize


@pytest.mark.parametrize(
    ("pasted", "driver", "password"),
    [
        ("mysql://app:pw@db/locks", "mysql+pymysql", "pw"),
        (" db+mysql://app:pw@db:3306/locks\n", "mysql+pymysql", "pw"),
        ("mariadb://app:p%40w@db/locks", "mariadb+pymysql", "p@w"),
        ("postgres://app:pw@db/locks?application_name=a@b", "postgresql+psycopg", "pw"),
        ("db+postgresql+psycopg2://app:p@w@db/locks", "postgresql+psycopg2", "p@w"),
        ("mysql://app:@p@w:1@db/locks", "mysql+pymysql", "@p@w:1"),
        ("mysql://app:p@w/x@db/locks", "mysql+pymysql", "p@w/x"),
        ("mysql://app:p@w?x=1@db/locks", "mysql+pymysql", "p@w?x=1"),
        ("mysql://app:p@w/x?y@db/locks", "mysql+pymysql", "p@w/x?y"),
        ("mysql://app@azure:p#w@db/locks", "mysql+pymysql", "p#w"),
    ],
)
def test_a_pasted_url_is_understood(pasted, driver, password):
    url = normalize(pasted)
    assert (url.drivername, url.password, url.host, url.database) == (
        driver,
        password,
        "db",
        "locks",
    )


@pytest.mark.parametrize(
    ("pasted", "advice"),
    [
        ("mysql+aiomysql://app:hunter2@db/locks", r"write mysql\+pymysql://"),
        ("postgresql+asyncpg://app:hunter2@db/locks", r"write postgresql\+psycopg://"),
        ("mysql+mysqldb://app:hunter2@db/locks", "driver that is missing"),
        ("mysql://app:hunter2@db", "names no database"),
        ("mysql://app:hunter2@db:port/locks", "cannot be read"),
        ("mysql://app:hunter2/locks", "cannot be read"),
        ("jdbc:mysql://app:hunter2@db/locks", "cannot be read"),
        ("app:hunter2@db/locks", "cannot be read"),
        ("sqlite://locks.db", "three slashes"),
        (None, "must be text"),
    ],
)
def test_a_wrong_url_gets_the_right_form_and_keeps_its_password(pasted, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, "MySQLdb", None)
    with pytest.raises(ConfigurationError, match=advice) as caught:
        Locker(pasted)
    assert "hunter2" not in str(caught.value)


def test_other_mistakes_are_named(tmp_path):
    for mistake, cause in (
        (lambda: Locker("sqlite://", table="a; DROP TABLE b"), "table name"),
        (lambda: Locker("sqlite://", engine_options={"colour": 1}), "colour"),
        (lambda: Locker(create_engine("sqlite://")), "use a file"),
        (lambda: Locker(f"sqlite:///{tmp_path}/absent/x.db").locks(), "unable to open"),
        (lambda: Locker("mysql://u@127.0.0.1:1/d?ssl-mode=REQUIRED").locks(), "ssl-mode"),
        (lambda: Locker("sqlite://").try_acquire(42), "must be text"),
    ):
        with pytest.raises(ConfigurationError, match=cause):
            mistake()


@pytest.mark.parametrize(
    "name", ["DBLockError", "LockHeld", "LeaseLost", "StoreUnavailable", "ConfigurationError"]
)
def test_errors_survive_pickle_and_json(name):
    error = getattr(celery_dblock, name)("why")
    backend = Celery(backend="cache+memory://", set_as_current=False).backend
    as_json = backend.decode(backend.encode(backend.prepare_exception(error)))
    for copy in (pickle.loads(pickle.dumps(error)), backend.exception_to_python(as_json)):
        assert (type(copy), copy.args) == (type(error), ("why",))


def test_importing_the_package_leaves_sqlalchemy_for_later():
    script = "import sys, celery_dblock; sys.exit('sqlalchemy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
