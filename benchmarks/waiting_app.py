"""The tests' app, with the usual recipe for waiting beside it."""

import time

from redis import Redis

from tests.support import jobs
from tests.support.journal import Journal


def build(plan):
    app, journal = jobs.build(plan), Journal(plan["folder"])
    redis = Redis.from_url(plan["conf"]["broker_url"])

    @app.task(name="recipe", bind=True, shared=False, max_retries=None)
    def recipe(self, seconds):
        journal.write("arrived")
        lock = redis.lock("k", timeout=60)
        if not lock.acquire(blocking=False):
            raise self.retry(countdown=1)
        journal.write("start", key="k")
        time.sleep(seconds)
        journal.write("end", key="k")
        lock.release()

    return app
