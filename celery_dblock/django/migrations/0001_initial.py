from django.db import migrations, models

from celery_dblock.django.operations import CreateTables


def _placeholder(name: str, permission: tuple[str, str]) -> migrations.CreateModel:
    key: models.AutoField[int, int] = models.AutoField(
        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
    )
    options = {"abstract": False, "managed": False, "base_manager_name": "objects"}
    permissions = {"default_permissions": ("view",), "permissions": (permission,)}
    return migrations.CreateModel(name, [("id", key)], {**options, **permissions})


class Migration(migrations.Migration):
    initial = True
    operations = (
        CreateTables(),
        _placeholder("Lock", ("stop_lock", "Can stop the holder of a lock")),
        _placeholder("Waiter", ("cancel_waiter", "Can cancel waiter")),
    )
