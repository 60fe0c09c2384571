"""The ``dblock`` fixture and plain assignments, in a Django project that names a real database."""

from sqlalchemy import create_engine, inspect

USERS_TESTS = """
import django
import pytest
from celery import Celery

from celery_dblock import get_locker
from tests.frameworks.djangosite import app

django.setup()


@pytest.mark.parametrize("again", range(2))
def test_each_test_has_a_fresh_file(dblock, again):
    assert dblock is get_locker(app)
    assert "sqlite" in repr(dblock)
    assert dblock.try_acquire("a")


def test_an_app_made_later_is_covered(dblock):
    later = Celery(set_as_current=False)
    later.conf.update(dblock_url=app.conf["CELERY_DBLOCK_URL"], dblock_table="other.locks")
    assert dblock.try_acquire("a")
    assert not get_locker(later).try_acquire("a")


def test_the_settings_come_back_and_an_assignment_wins(tmp_path):
    assert "mysql" in repr(get_locker(app))
    app.conf.dblock_url = f"sqlite:///{tmp_path}/mine.db"
    assert "mine.db" in repr(get_locker(app))
"""


def test_a_users_tests_never_reach_the_real_database(site):
    site.env["DJANGO_SETTINGS_MODULE"] = "tests.frameworks.djangosite.settings"
    (module := site.folder / "test_mine.py").write_text(USERS_TESTS)
    assert "4 passed" in site.python("-m", "pytest", "-q", "-p", "no:celery", module)
    assert inspect(create_engine(site.env["LOCK_URL"])).get_table_names() == []
