"""The system checks. They connect to nothing, since every management command runs them."""

from typing import Any

from celery import current_app
from django.conf import settings
from django.core import checks

from ..errors import ConfigurationError
from ..tasks.apps import acquirer_of
from ..tasks.settings import reject_misspelled, setting


def check_settings(**_: Any) -> list[checks.CheckMessage]:
    try:
        reject_misspelled(dir(settings))
        acquirer_of(current_app)
    except ConfigurationError as error:
        return [checks.Error(str(error), id="celery_dblock.E001")]
    if setting(current_app.conf, "dblock_url") and setting(current_app.conf, "dblock_database"):
        problem = "CELERY_DBLOCK_DATABASE does nothing, because CELERY_DBLOCK_URL is set."
        return [checks.Warning(problem, hint="Remove one of them.", id="celery_dblock.W001")]
    return []


def check_deployment(**_: Any) -> list[checks.CheckMessage]:
    try:
        if acquirer_of(current_app).database.engine.dialect.name != "sqlite":
            return []
    except ConfigurationError:
        return []  # check_settings reports it
    problem = (
        "The locks are in SQLite. They exclude only the workers of one host, and cannot be "
        "taken or renewed while any transaction writes to the file."
    )
    hint = "Use PostgreSQL, MySQL or MariaDB in production."
    return [checks.Warning(problem, hint=hint, id="celery_dblock.W002")]
