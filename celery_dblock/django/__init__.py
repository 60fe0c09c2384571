"""The Django app. This file imports no Django, so that the settings can ask whether it is used."""

import os
import sys
from typing import Any


def project_settings() -> Any:
    """Django's settings if they list this app, else None.

    It does not wait for ``django.setup()``, which Celery's own commands never call.
    """
    settings: Any = getattr(sys.modules.get("django.conf"), "settings", None)
    if settings is None or not (settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE")):
        return None
    return settings if any(app.startswith(__name__) for app in settings.INSTALLED_APPS) else None
