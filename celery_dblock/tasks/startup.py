"""Stops a starting worker whose database refuses it. An outage does not: tasks wait those out."""

import logging
from time import sleep

from ..db.store import Store
from ..errors import ConfigurationError, DBLockError
from ..locks.manager import LeaseManager

logger = logging.getLogger("celery_dblock")

# A passing fault can look like a refusal, so only one that lasts through these pauses counts.
_PAUSES = (0.5, 1.5)


def check_database(manager: LeaseManager) -> None:
    """Asks through the keeper, whose connections are the ones that tasks will depend on."""
    for pause in (*_PAUSES, None):
        try:
            return manager.call(_use_lock_table)
        except ConfigurationError:
            if pause is None:
                raise
            sleep(pause)
        except DBLockError as error:
            return logger.warning("Starting without the lock database: %s", error)


def _use_lock_table(store: Store) -> None:
    """Needs every column and right that a lock needs, and changes nothing."""
    table, columns = store.sql.table, ", ".join(store.connections.database.table.columns.keys())
    store.connections.execute(
        f"INSERT INTO {table} ({columns}) SELECT {columns} FROM {table} WHERE 1 = 0"
    )
    store.connections.execute(f"UPDATE {table} SET owner = owner WHERE 1 = 0")
