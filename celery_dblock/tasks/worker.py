"""A worker's start: check the set-up, and start the keeper."""

import os
import threading
from typing import Any

from celery import current_app
from celery.concurrency import get_implementation, prefork
from celery.signals import task_revoked, worker_init, worker_process_init

from ..errors import ConfigurationError
from . import unique
from .apps import AppAcquirer, acquirer_of
from .endings import omit_their_tracebacks
from .interrupt import install_signal_handler
from .request import receive_receipt
from .settings import KEEPER_SETTING, reject_misspelled
from .spares import keep_spares
from .spec import is_locked, spec_of
from .started import track_start_after_lock


@worker_init.connect
def _on_worker_init(sender: Any, **_: Any) -> None:
    try:
        _prepare(sender)
    except ConfigurationError as error:
        raise SystemExit(f"celery_dblock: {error}") from None  # Celery swallows anything less


def _prepare(worker: Any) -> None:
    app = worker.app
    reject_misspelled(app.conf)
    if not _prepare_tasks(app) and not app.conf.get("dblock_url"):
        return
    _send_last_acknowledgements(worker)
    acquirer = acquirer_of(app)
    if acquirer.database.in_memory:
        if issubclass(get_implementation(worker.pool_cls), prefork.TaskPool):
            raise ConfigurationError(
                "each pool process would have an in-memory SQLite database of its own, and "
                "nothing would be locked; point dblock_url at a file or a server"
            )
    elif os.name == "posix" and not acquirer.keeper:
        _start_keeper(worker, acquirer)


def _prepare_tasks(app: Any) -> bool:
    locked = [task for task in app.tasks.values() if is_locked(task)]
    for task in locked:
        spec_of(task)
        track_start_after_lock(task)
    if locked:
        install_signal_handler()
        keep_spares(app)
        omit_their_tracebacks()
    return bool(locked)


def _send_last_acknowledgements(worker: Any) -> None:
    """With no event loop, Celery 5.3 drops those of a warm shutdown, and the waiter runs again."""
    on_stopped = worker.on_stopped

    def acknowledge_then_close() -> None:
        if worker.consumer:
            worker.consumer.perform_pending_operations()
        on_stopped()

    worker.on_stopped = acknowledge_then_close


def _start_keeper(worker: Any, acquirer: AppAcquirer) -> None:
    from ..keeper.supervisor import Supervisor

    settings = acquirer.settings
    supervisor = Supervisor(
        acquirer.database.engine.url,
        settings.table,
        settings.create_table,
        settings.engine_options,
        on_relay=receive_receipt,
    )
    worker.app.conf[KEEPER_SETTING] = supervisor.address
    acquirer.use_keeper(supervisor.address)
    start = worker.start

    def start_then_retire() -> None:
        try:
            start()
        finally:
            # A worker on a thread, as in tests, ends long before its process.
            if threading.current_thread() is not threading.main_thread():
                worker.app.conf[KEEPER_SETTING] = None
                acquirer.use_keeper(None)
                supervisor.retire()

    worker.start = start_then_retire


@worker_process_init.connect
def _on_process_init(**_: Any) -> None:
    _prepare_tasks(current_app)  # a spawned child inherits nothing


@task_revoked.connect
def _on_revoked(sender: Any, request: Any, **_: Any) -> None:
    if is_locked(sender):
        unique.end(sender, request, wait=False)
