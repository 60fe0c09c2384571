"""A worker's start: check the set-up, and start the keeper."""

import os
from typing import Any

from celery.concurrency import get_implementation, prefork
from celery.signals import task_revoked, worker_init, worker_process_init

from ..locks.errors import ConfigurationError
from . import unique
from .apps import app_locker
from .request import body_started
from .settings import KEEPER_SETTING, reject_misspelled
from .spec import is_locked, spec_of
from .stopping import install_signal_handler


@worker_init.connect
def _on_worker_init(sender: Any, **_: Any) -> None:
    try:
        _prepare(sender)
    except ConfigurationError as error:
        raise SystemExit(f"celery_dblock: {error}") from None  # Celery swallows anything less


def _prepare(worker: Any) -> None:
    from ..keeper.supervisor import Supervisor

    app = worker.app
    reject_misspelled(app.conf)
    specs = [spec_of(task) for task in app.tasks.values() if is_locked(task)]
    if not specs and not app.conf.get("dblock_url"):
        return
    locker = app_locker(app)
    install_signal_handler()
    if locker._database.in_memory:
        if issubclass(get_implementation(worker.pool_cls), prefork.TaskPool):
            raise ConfigurationError(
                "each pool process would have an in-memory SQLite database of its own, and "
                "nothing would be locked; point dblock_url at a file or a server"
            )
    elif os.name == "posix" and not locker.keeper:
        settings = locker.settings
        address = Supervisor(
            locker._database.engine.url,
            settings.table,
            settings.create_table,
            settings.engine_options,
            on_relay=body_started,
        ).address
        app.conf[KEEPER_SETTING] = address
        locker.use_keeper(address)


@worker_process_init.connect
def _on_process_init(**_: Any) -> None:
    install_signal_handler()  # a spawned child inherits none


@task_revoked.connect
def _on_revoked(sender: Any, request: Any, **_: Any) -> None:
    if is_locked(sender):
        unique.end(sender, request, wait=False)
