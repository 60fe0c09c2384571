"""A worker's start: check the set-up, and start the keeper and the dispatcher."""

import os
import threading
from functools import cache
from typing import Any

from celery import current_app
from celery.concurrency import get_implementation, prefork
from celery.signals import task_revoked, worker_init, worker_process_init

from .. import compat
from ..errors import ConfigurationError
from ..waiting import headers
from . import events
from .apps import AppAcquirer, acquirer_of
from .interrupt import install_signal_handler
from .run import track_start_after_lock
from .settings import KEEPER_SETTING, has_database, reject_misspelled
from .spec import is_locked, spec_of
from .startup import check_database
from .subprocesses import run_one_at_a_time, track_subprocesses


@worker_init.connect
def _on_worker_init(sender: Any, **_: Any) -> None:
    try:
        _prepare(sender)
    except ConfigurationError as error:
        raise SystemExit(f"celery_dblock: {error}") from None  # Celery swallows anything less


def _prepare(worker: Any) -> None:
    app = worker.app
    reject_misspelled(app.conf)
    if not _prepare_tasks(app) and not has_database(app.conf):
        return
    acquirer = acquirer_of(app)
    if acquirer.database.in_memory:
        if issubclass(get_implementation(worker.pool_cls), prefork.TaskPool):
            raise ConfigurationError(
                "each pool process would have an in-memory SQLite database of its own, and "
                "nothing would be locked; point dblock_url at a file or a server"
            )
    elif os.name == "posix" and not acquirer.keeper:
        _start_keeper(worker, acquirer)
    check_database(acquirer.manager)
    from .consumer import WaitingStep  # only workers need Celery's bootsteps

    app.steps["consumer"].add(WaitingStep)
    _watch_revokes()


def _prepare_tasks(app: Any) -> bool:
    locked = [task for task in app.tasks.values() if is_locked(task)]
    for task in locked:
        spec_of(task)
        track_start_after_lock(task)
    if locked:
        install_signal_handler()
        track_subprocesses()
    return bool(locked)


@cache
def _watch_revokes() -> None:
    def record(consumer: Any, task_ids: Any, stamps: Any) -> None:
        if step := getattr(consumer.app, "dblock_step", None):
            step.revoke(task_ids, stamps)

    compat.on_revoke_received(record)


def _start_keeper(worker: Any, acquirer: AppAcquirer) -> None:
    from ..keeper.supervisor import Supervisor

    settings = acquirer.settings
    supervisor = Supervisor(
        acquirer.database.engine.url,
        settings.table,
        settings.create_table,
        settings.engine_options,
        on_relay=events.receive,
        ttl=settings.ttl,
        warn_after=settings.warn_after,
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
    run_one_at_a_time()  # only prefork and solo send this signal
    _prepare_tasks(current_app)  # a spawned child inherits nothing


@task_revoked.connect
def _on_revoked(sender: Any, request: Any, **_: Any) -> None:
    """An expiry, or a revoke that this worker heard of late, must free the task's reservations."""
    if is_locked(sender) and (step := getattr(sender.app, "dblock_step", None)):
        header = headers.Header.read(vars(request))
        if header.predecessor:
            step.end_inheritance(header)
        if request.get(headers.UNIQUE):
            step.revoke([request.id], {})
