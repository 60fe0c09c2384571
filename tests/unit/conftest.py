import pytest
from celery import Celery

from celery_dblock import get_locker


@pytest.fixture
def app(tmp_path):
    with Celery("unit", broker="memory://", set_as_current=False) as app:
        app.conf.dblock_url = f"sqlite:///{tmp_path}/locks.db"
        yield app


@pytest.fixture
def task(app):
    """``app.task``, without leaking the task into every later app."""
    return lambda function=None, **options: (
        app.task(shared=False, **options)(function)
        if function
        else app.task(shared=False, **options)
    )


@pytest.fixture
def locker(app):
    return get_locker(app)
