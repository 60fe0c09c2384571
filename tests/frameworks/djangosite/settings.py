import os

SECRET_KEY = "test"
USE_TZ = True
INSTALLED_APPS = ["django_celery_beat", "tests.frameworks.djangosite"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["FOLDER"] + "/site.db"}
}
CELERY_BROKER_URL = CELERY_RESULT_BACKEND = os.environ["REDIS_URL"]
CELERY_BEAT_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"
CELERY_DBLOCK_URL = os.environ["LOCK_URL"]
CELERY_DBLOCK_PURGE_EVERY = os.environ.get("PURGE_EVERY", "1")
