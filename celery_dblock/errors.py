"""The public errors. Each carries only its message, so it survives any serializer."""


class DBLockError(Exception):
    """Base of every error that this package raises."""

    # Result backends store this name, so it must outlive any move of the file.
    __module__ = "celery_dblock"


class LockHeld(DBLockError):
    """Somebody else holds the tag."""

    __module__ = "celery_dblock"


class LeaseLost(DBLockError):
    """The lease is no longer known to be held: somebody else may have the tag."""

    __module__ = "celery_dblock"


class StoreUnavailable(DBLockError):
    """The database gave no answer. Waiting may cure it."""

    __module__ = "celery_dblock"


class ConfigurationError(DBLockError, ValueError):
    """A setting, option, tag or database right is wrong. Waiting cannot cure it."""

    __module__ = "celery_dblock"


class RowBlocked(StoreUnavailable):
    """A statement gave up waiting for a row that an open transaction has locked."""


class TableFull(StoreUnavailable):
    """The database has no room for another row. Deleting old rows may cure it."""
