"""Drives the project in shop/ from outside, as its developers and its staff would."""

import json
import os
import re
import subprocess
import sys
from html import unescape

import requests
from sqlalchemy import create_engine, inspect, make_url

from tests.support.deployment import Worker
from tests.support.journal import Journal
from tests.support.processes import ROOT, Process, free_port
from tests.support.waiting import wait_until

APP = "tests.frameworks.shop"
LOGIN = "hunter2"
USERS = f"""
from django.contrib.auth.models import Permission, User

User.objects.create_superuser("root", password="{LOGIN}")
for name, rights in {{
    "nobody": [],
    "viewer": ["view_lock", "view_waiter"],
    "stopper": ["view_lock", "stop_lock", "cancel_waiter"],
}}.items():
    user = User.objects.create_user(name, password="{LOGIN}", is_staff=True)
    user.user_permissions.set([Permission.objects.get(codename=right) for right in rights])
"""


def entry(url, **changes):
    """The URL as an entry of DATABASES."""
    url = make_url(url)
    backend = url.get_backend_name().replace("sqlite", "sqlite3")
    given = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password}
    given |= {"HOST": url.host, "PORT": url.port, "ENGINE": f"django.db.backends.{backend}"}
    return {name: value for name, value in given.items() if value} | changes


def tables(url):
    engine = create_engine(url)
    names = inspect(engine).get_table_names()
    engine.dispose()
    return sorted(names)


class Shop:
    def __init__(self, url, folder, redis_url, stack, settings):
        self.url, self.folder, self.journal = url, folder, Journal(folder)
        self.settings = {"DATABASES": {"default": entry(url)}, **settings}
        self._redis_url, self._stack = redis_url, stack

    @property
    def env(self):
        return {
            "DJANGO_SETTINGS_MODULE": f"{APP}.settings",
            "SETTINGS": json.dumps(self.settings),
            "DRIVER": "mysqldb" if "+mysqldb" in self.url else "pymysql",
            "FOLDER": str(self.folder),
            "REDIS_URL": self._redis_url,
        }

    def python(self, *arguments, status=0):
        done = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | self.env,
            cwd=ROOT,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def manage(self, *arguments, status=0):
        return self.python("-m", "django", *arguments, status=status)

    def run(self, code, status=0):
        return self.python("-c", f"import django; django.setup()\n{code}", status=status)

    def dblock(self, *arguments):
        return self.python("-m", "celery", "-A", APP, "dblock", *arguments)

    def celery(self, command, *arguments):
        return self._start(Worker, command, "celery", "-A", APP, command, "-l", "INFO", *arguments)

    def serve(self):
        self.manage("migrate")
        self.run(USERS)
        address = f"127.0.0.1:{free_port()}"
        self.admin = f"http://{address}/admin/"
        self._start(Process, "web", "django", "runserver", "--noreload", "--insecure", address)

    def staff(self, name="root"):
        return Staff(self._stack.enter_context(requests.Session()), self.admin, name)

    def _start(self, kind, name, *command):
        log = self.folder / f"{name}.log"
        process = kind([sys.executable, "-m", *command], log, self.env, cwd=ROOT)
        self._stack.callback(lambda: print(process.logs()[-6000:]))
        self._stack.callback(process.destroy)
        return process


class Staff:
    """Somebody who has logged in to the admin."""

    def __init__(self, session, admin, name):
        self.session, self.admin = session, admin
        session.trust_env = False
        wait_until(self._is_up, 60)
        assert "Log out" in self.post("../login/?next=/admin/", username=name, password=LOGIN).text

    def get(self, page, **query):
        return self.session.get(f"{self.admin}celery_dblock/{page}", params=query)

    def post(self, page, **form):
        token = {"csrfmiddlewaretoken": self.session.cookies["csrftoken"]}
        return self.session.post(f"{self.admin}celery_dblock/{page}", token | form)

    def confirm(self, question):
        form = {}
        for name, value in re.findall(r'"hidden" name="(\w+)" value="(.*?)"', question.text):
            form.setdefault(name, []).append(unescape(value))
        return self.session.post(question.url, form | {"confirmed": "yes"})

    def _is_up(self):
        try:
            return self.get("../login/").ok
        except requests.ConnectionError:
            return False


def rows(response):
    assert response.ok, response.text
    lines = re.findall(r"<tr>(.*?)</tr>", response.text.partition("result_list")[2], re.S)[1:]
    return [list(map(unescape, re.findall(r"<td>(.*?)</td>", line))) for line in lines]


def checkboxes(response):
    return re.findall(r'"checkbox" name="selected" value="(.*?)"', response.text)
