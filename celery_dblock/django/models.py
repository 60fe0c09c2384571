"""Models for the admin's pages and permissions. They have no rows: use ``get_locker()``."""

from typing import Any

from django.db import models


class _NoRows(models.Manager[Any]):
    """``dumpdata`` reads every model, and the tables may be in a database that Django lacks."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class _Placeholder(models.Model):
    objects = _NoRows()

    class Meta:
        abstract = True
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view",)


class Lock(_Placeholder):
    class Meta(_Placeholder.Meta):
        permissions = (("stop_lock", "Can stop the holder of a lock"),)


class Waiter(_Placeholder):
    class Meta(_Placeholder.Meta):
        permissions = (("cancel_waiter", "Can cancel waiter"),)
