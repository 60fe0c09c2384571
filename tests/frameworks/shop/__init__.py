"""A Django project whose whole set-up is one line in INSTALLED_APPS."""

from celery import Celery

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
