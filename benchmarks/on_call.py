"""What operators read, on small and large tables of waiters."""

import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

from celery import Celery

from celery_dblock import single_instance
from tests.frameworks.django_site import Shop, rows
from tests.support.rows import fill_waiters

from .timing import medians, show, show_ratios

_SIZES = ((10, 1), (100_000, 1), (100_000, 10_000))  # waiters and tags


def waiters(bench):
    """The command, and ``lock_status`` for one of the tags."""
    program, commands, statuses = Path(sys.executable).with_name("celery-dblock"), {}, {}
    for count, tags in _SIZES:
        fill_waiters(url := bench.mysql.new_database(), count, tags)
        name = f"{count:,} waiters on {tags:,} tag(s)"
        for arguments in ([], ["--json"]):
            command = [program, "--url", url, "waiters", *arguments]
            run = partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)
            commands[" ".join([name, *arguments])] = run
        app = Celery(set_as_current=False)
        app.conf.dblock_url = url
        task = app.task(shared=False, lazy=False)(single_instance("tag {number}")(_no_op))
        assert task.lock_status(0).waiting == count // tags
        statuses[name] = partial(task.lock_status, 0)
    show_ratios("dblock waiters", medians(commands, rounds=3, each=1))
    show_ratios("lock_status", medians(statuses, rounds=5, each=3))


def django_admin(bench):
    views, columns = {"first page": {}, "last page": {"p": 1000}, "search": {"q": "tag 77"}}, {}
    with ExitStack() as stack:
        servers = [bench.mysql, *(stack.enter_context(kind()) for kind in bench.other_databases)]
        for server in servers:
            with redirect_stdout(None), ExitStack() as processes:  # a Shop prints its logs
                url = server.new_database()
                site = Shop(url, bench.new_folder(), bench.redis.url, processes, {})
                site.serve()
                fill_waiters(url, 100_000, 256, message=bytes(1000))
                staff = site.staff()
                opens = {name: partial(_open, staff, query) for name, query in views.items()}
                columns[type(server).__name__] = medians(opens, rounds=3, each=1).values()
    lines = zip(views, *columns.values(), strict=True)
    show("Seconds to list 100,000 waiters of 1 KB in Django's admin", ["", *columns], lines)


def _open(staff, query):
    assert len(rows(staff.get("waiter/", **query))) == 100


def _no_op(number):
    pass
