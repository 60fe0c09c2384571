"""An app whose tasks start processes in every way, and meddle with signals."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from celery import Celery, Task
from celery.exceptions import SoftTimeLimitExceeded

from celery_dblock import LeaseLost, single_instance

from .journal import Journal
from .waiting import wait_until

# It notes its pid in the file that it is given, and then neither ends nor takes a hint.
SLEEPER = 'trap "" TERM HUP INT; echo $$ >> "$0"; exec sleep 200'
_executor = ThreadPoolExecutor(1)


def build(plan):
    app = Celery("spawners", set_as_current=False)
    app.conf.update(plan["conf"])
    journal = Journal(plan["folder"])

    def body(self, key="k", ways=(), then="wait", meddle=None, inner=None):
        pids = str(journal.folder / f"{key}.pids")
        if meddle:
            MEDDLERS[meddle]()
        for way in ways:
            WAYS[way](["/bin/sh", "-c", SLEEPER, pids])
        if inner:
            with suppress(LeaseLost):
                app.tasks["job"](**inner)
        journal.write("start", key=key)
        try:
            return ENDINGS[then](f"sh -c '{SLEEPER}' {pids} | cat")
        except LeaseLost:
            journal.write("stopped", key=key)
            raise

    class Lingering(Task):
        def on_success(self, *_):
            journal.write("returned")
            time.sleep(200)

    for name, options in plan["tasks"].items():
        options = dict(options)
        locked = single_instance("job:{key}", **options.pop("lock", {}))(body)
        base = Lingering if options.pop("lingers", False) else Task
        app.task(name=name, bind=True, base=base, shared=False, **options)(locked)
    app.task(name="unlocked", bind=True, shared=False)(body)

    @app.task(name="leaves a thread", shared=False)
    def leaves_a_thread(key, ways):
        def start_later():
            wait_until(journal.is_open)
            for way in ways:
                WAYS[way](["/bin/sh", "-c", SLEEPER, str(journal.folder / f"{key}.pids")])
            journal.write("start", key=key)

        threading.Thread(target=start_later).start()

    return app


def _line(command):
    return f"sh -c '{command[2]}' {command[3]}"


def _sleep_in_python(command):
    with open(command[3], "a") as pids:
        print(os.getpid(), file=pids)
    time.sleep(200)


def _double_fork(command):
    if not (child := os.fork()):
        os.setsid()
        if not os.fork():
            os.closerange(0, 1024)
            os.execve(command[0], command, {})
        os._exit(0)
    os.waitpid(child, 0)


def _multiprocessing(method):
    def start(command):
        # A pool child must undo what billiard has set, or multiprocessing refuses to start any.
        key = multiprocessing.process.AuthenticationString(b"key")
        multiprocessing.current_process()._config.update(daemon=False, authkey=key)
        context = multiprocessing.get_context(method)
        context.Process(target=_sleep_in_python, args=(command,)).start()

    return start


def _reset_limits(command):
    """As sudo and su do, under a parent that stays."""
    code = (
        "import os, resource, sys; resource.setrlimit(10, (-1, -1)); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    subprocess.Popen(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code, *command])


WAYS = {
    "popen": lambda command: subprocess.Popen(command),
    "pipeline": lambda command: subprocess.Popen(f"{_line(command)} | cat", shell=True),
    "session": lambda command: subprocess.Popen(command, start_new_session=True, env={}),
    "system": lambda command: os.system(f"env -i setsid {_line(command)} &"),
    "posix_spawn": lambda command: os.posix_spawn(command[0], command, {}),
    "double fork": _double_fork,
    "reset limits": _reset_limits,
    "thread": lambda command: threading.Thread(target=subprocess.Popen, args=(command,)).start(),
    "executor": lambda command: _executor.submit(subprocess.Popen, command).result(),
    **{method: _multiprocessing(method) for method in ("fork", "spawn", "forkserver")},
}


def _catch_soft_limit(line):
    with suppress(SoftTimeLimitExceeded):
        subprocess.run(line, shell=True)


def _ignore_sigterm(line):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run(line, shell=True)


def _spin(_line):
    while True:
        pass


ENDINGS = {
    "wait": lambda line: subprocess.run(line, shell=True),
    "system": os.system,
    "catch": _catch_soft_limit,
    "deaf": _ignore_sigterm,
    "read": lambda _: os.read(os.pipe()[0], 1),
    "spin": _spin,
    "return": lambda _: os.getpid(),
    "raise": lambda _: {}["as planned"],
    "exit": lambda _: sys.exit(1),
}


def _replace_from_c(*numbers):
    """Like Go's runtime: unknown to Python, and with SA_RESTART, so a blocking call goes on."""
    libc = ctypes.CDLL(None)
    for number in numbers:
        libc.signal(int(number), libc.getpid)


def _replace_from_python(*numbers):
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)


_HARMLESS = (signal.SIGURG, signal.SIGWINCH)
MEDDLERS = {
    "go": lambda: _replace_from_c(signal.SIGURG),
    "replace all from C": lambda: _replace_from_c(*_HARMLESS),
    "replace one": lambda: _replace_from_python(signal.SIGWINCH),
    "replace all": lambda: _replace_from_python(*_HARMLESS),
    "block one": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH]),
    "block all": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, _HARMLESS),
}
