"""The app factory, with the task base that Flask documents."""

import os

from celery import Celery, Task, shared_task
from flask import Flask, current_app

from celery_dblock import current_lease, single_instance


def create_app():
    flask = Flask("flasksite")
    flask.config["CELERY"] = {
        "broker_url": os.environ["REDIS_URL"],
        "result_backend": os.environ["REDIS_URL"],
        "dblock_url": os.environ["LOCK_URL"],
    }

    class InContext(Task):
        def __call__(self, *args, **kwargs):
            with flask.app_context():
                return self.run(*args, **kwargs)

    celery = flask.extensions["celery"] = Celery(flask.name, task_cls=InContext)
    celery.config_from_object(flask.config["CELERY"])
    celery.set_default()
    return flask


@shared_task(name="report")
@single_instance(tag=lambda: f"{current_app.name} report")
def report():
    return current_lease().tag


app = create_app().extensions["celery"]
