import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from celery_dblock import Locker
from tests.frameworks.django_site import Shop
from tests.support.deployment import Worker
from tests.support.processes import ROOT


class Site:
    def __init__(self, folder, env, stack):
        self.folder, self.env, self._stack = folder, env, stack
        self.locker = Locker(env["LOCK_URL"])

    def python(self, *arguments):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=os.environ | self.env, cwd=ROOT, text=True)

    def celery(self, app, command, *arguments, **env):
        process = Worker(
            [sys.executable, "-m", "celery", "-A", app, command, "-l", "INFO", *arguments],
            self.folder / f"{command}{len(env)}.log",
            self.env | env,
            cwd=ROOT,
        )
        self._stack.callback(lambda: print(process.logs()))
        self._stack.callback(process.destroy)
        return process


@pytest.fixture
def site(tmp_path, mysql, redis):
    redis.flush()
    env = {"FOLDER": str(tmp_path), "REDIS_URL": redis.url, "LOCK_URL": mysql.new_database()}
    with ExitStack() as stack:
        yield Site(tmp_path, env, stack)


@pytest.fixture
def shop(tmp_path, redis):
    """Makes the Django project in shop/, given its database and any other settings."""
    redis.flush()
    with ExitStack() as stack:
        yield lambda url, **settings: Shop(url, tmp_path, redis.url, stack, settings)
