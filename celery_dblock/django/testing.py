"""Keeps locks out of the real database under Django's test runner, or pytest-django.

Django has no public sign that tests are running, so the private names that tell are all here.
The keeper imports this file too, and has no Django.
"""

import sys
from functools import cache, wraps
from typing import Any

from ..errors import ConfigurationError
from ..locks.manager import disconnect_all

_real_names: dict[str, Any] = {}


def note_real_databases() -> None:
    from django.conf import settings

    for alias, database in settings.DATABASES.items():
        _real_names.setdefault(alias, database.get("NAME", ""))


def is_running() -> bool:
    """``mail.outbox`` would not do: the locmem email backend makes it outside tests too."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def needs_stand_in(connection: Any) -> bool:
    """Whether the test run's locks must live in memory.

    The runner makes a test database only for the aliases that some test asks for. And SQLite has
    one writer, which a TestCase is from start to end.
    """
    name = connection.settings_dict["NAME"]
    return bool(connection.vendor == "sqlite" or name == _real_names.get(connection.alias, name))


def own_blocks(connection: Any) -> int:
    """How many of the open ``atomic()`` blocks are not a TestCase's."""
    return sum(not block._from_testcase for block in connection.atomic_blocks)


def cannot_pin(connection: Any, lock_backend: str) -> bool:
    """Whether a test's fence must only check the lease.

    A TestCase would keep the rows locked until it ends, and a stand-in's rows are out of reach.
    """
    is_in_test_case = own_blocks(connection) < len(connection.atomic_blocks)
    return is_in_test_case or (is_running() and lock_backend == "sqlite")


def refuse(*_: Any) -> None:
    """Called for each new connection to the real database."""
    if is_running():
        raise ConfigurationError(
            "this Locker was made before the tests began, so it leads to the real database; "
            "call get_locker() where it is used, and not on import"
        )


@cache
def disconnect_before_drop(creation: Any) -> None:
    """PostgreSQL drops no database that has connections, and Django sends no signal first."""
    destroy = creation.destroy_test_db

    @wraps(destroy)
    def disconnect_and_destroy(*args: Any, **kwargs: Any) -> Any:
        disconnect_all()
        return destroy(*args, **kwargs)

    creation.destroy_test_db = disconnect_and_destroy
