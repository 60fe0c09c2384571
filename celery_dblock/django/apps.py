"""What ``"celery_dblock.django"`` in ``INSTALLED_APPS`` loads."""

from django.apps import AppConfig
from django.core import checks

from . import testing
from .checks import check_deployment, check_settings


class DBLockConfig(AppConfig):
    name = "celery_dblock.django"
    label = "celery_dblock"
    verbose_name = "Celery locks"
    default_auto_field = "django.db.models.AutoField"  # or the project's would alter the models

    def ready(self) -> None:
        testing.note_real_databases()
        checks.register(check_settings, self.label)
        checks.register(check_deployment, self.label, deploy=True)
