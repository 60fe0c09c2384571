"""The beat task that deletes old rows. It registers and schedules itself."""

from datetime import timedelta
from typing import Any

from celery import shared_task
from celery.signals import beat_init

from .apps import get_locker
from .settings import Settings, has_database

NAME = "celery_dblock.purge"


@shared_task(name=NAME, bind=True, ignore_result=True)
def purge(self: Any) -> int:
    return get_locker(self.app).purge()


@beat_init.connect
def _schedule(sender: Any, **_: Any) -> None:
    """At beat's start: an entry made any earlier is wiped by ``conf.beat_schedule = {...}``."""
    conf, scheduler = sender.app.conf, sender.scheduler
    if not has_database(conf) or NAME in conf.beat_schedule:
        return
    if every := Settings.read(conf).purge_every:
        # It expires, so that purges do not pile up. django-celery-beat has its own word for that.
        options = {"expires": max(every, 60), "expire_seconds": round(max(every, 60))}
        scheduler.update_from_dict(
            {NAME: {"task": NAME, "schedule": timedelta(seconds=every), "options": options}}
        )
    elif stored := getattr(scheduler.schedule.pop(NAME, None), "model", None):
        stored.delete()  # django-celery-beat keeps entries in its database
