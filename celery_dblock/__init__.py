"""Run a Celery task once at a time, under a lock that lives exactly as long as the task."""

from typing import TYPE_CHECKING

from . import signals
from .db.lanes import WaiterInfo
from .db.records import LockInfo
from .errors import ConfigurationError, DBLockError, LeaseLost, LockHeld, StoreUnavailable
from .locks.lease import Lease
from .locks.locker import Locker
from .locks.tags import Tag
from .tasks import purge as _purge  # noqa: F401 (registers itself)
from .tasks import worker as _worker  # noqa: F401 (registers itself)
from .tasks.apps import get_locker
from .tasks.declare import SingleInstanceTask, single_instance
from .tasks.run import current_lease
from .tasks.status import LockStatus

if TYPE_CHECKING:
    from .db.tables import metadata
else:

    def __getattr__(name):
        if name != "metadata":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .db.tables import metadata  # SQLAlchemy is slow to import

        return metadata


__all__ = [
    "ConfigurationError",
    "DBLockError",
    "Lease",
    "LeaseLost",
    "LockHeld",
    "LockInfo",
    "LockStatus",
    "Locker",
    "SingleInstanceTask",
    "StoreUnavailable",
    "Tag",
    "WaiterInfo",
    "current_lease",
    "get_locker",
    "metadata",
    "signals",
    "single_instance",
]
