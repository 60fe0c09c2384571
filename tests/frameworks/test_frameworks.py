import re
import sqlite3
from contextlib import closing

import pytest
from celery import Celery

from celery_dblock import LockHeld
from tests.support.journal import Journal
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

DJANGO = "tests.frameworks.djangosite"
SEND_ON_COMMIT = f"""
from django.db import transaction
from {DJANGO}.tasks import settle

with transaction.atomic():
    for _ in range(3):
        if hasattr(settle, "delay_on_commit"):  # since Celery 5.4
            settle.delay_on_commit(7)
        else:
            transaction.on_commit(lambda: settle.delay(7))
"""


def test_a_django_project(site):
    site.env["DJANGO_SETTINGS_MODULE"] = f"{DJANGO}.settings"
    site.python("-m", "django", "migrate")
    worker, beat = site.celery(DJANGO, "worker", "-c2"), site.celery(DJANGO, "beat")
    site.python("-m", "django", "shell", "-c", SEND_ON_COMMIT)
    journal = Journal(site.folder)
    journal.wait("start", order_id=7)
    assert "order:7" in site.python("-m", "celery", "-A", DJANGO, "dblock", "list")
    assert PASSWORD not in site.python("-m", "celery", "-A", DJANGO, "report")
    journal.open_gate()
    wait_until(lambda: "Task celery_dblock.purge" in worker.logs())
    assert len(re.findall(r"settle\[.*\] received", worker.logs())) == 1

    def is_scheduled():
        with closing(sqlite3.connect(site.folder / "site.db")) as connection:
            names = connection.execute("SELECT name FROM django_celery_beat_periodictask")
            return ("celery_dblock.purge",) in names.fetchall()

    assert is_scheduled()
    beat.destroy()
    site.celery(DJANGO, "beat", PURGE_EVERY="None")
    wait_until(lambda: not is_scheduled())


def test_a_flask_app_factory(site, redis):
    site.celery("tests.frameworks.flasksite", "worker", "-c2")
    with Celery(broker=redis.url, backend=redis.url, set_as_current=False) as sender:
        assert sender.send_task("report").get(30) == "flasksite report"
        assert site.locker.try_acquire("flasksite report", wait=10)
        with pytest.raises(LockHeld):
            sender.send_task("report").get(30)
