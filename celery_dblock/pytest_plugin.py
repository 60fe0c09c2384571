"""The ``dblock`` fixture, which pytest finds through an entry point."""

import pytest
from celery import current_app

from .locks.locker import Locker
from .tasks import settings
from .tasks.apps import get_locker
from .values import DEFAULT_TABLE


@pytest.fixture  # type: ignore[untyped-decorator]
def dblock(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Locker:
    """Points every Celery app at a fresh SQLite file for one test, and gives its Locker."""
    if current_app.conf.get(settings.KEEPER_SETTING):
        pytest.fail(
            "a running worker keeps its lock database; ask for 'dblock' before the worker",
            pytrace=False,
        )
    for name, value in {
        "dblock_url": f"sqlite:///{tmp_path_factory.mktemp('dblock') / 'locks.db'}",
        "dblock_table": DEFAULT_TABLE,
        "dblock_create_table": True,
        "dblock_engine_options": None,
    }.items():
        monkeypatch.setitem(current_app.conf.changes, name, value)
        # An app that is not current, or that a factory makes later, must not reach its server.
        monkeypatch.setitem(settings.forced, name, value)
    return get_locker()
