"""This package's threads take no signals, and change no mask but their own."""

import signal
import subprocess
import sys

import pytest

from celery_dblock import Locker
from celery_dblock.background import Background
from tests.support.processes import ROOT
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until


def blocked():
    return signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_signal_waits_for_the_applications_thread(postgresql):
    script = """
import os, signal, sys, time, celery_dblock
with (locker := celery_dblock.Locker(sys.argv[1], ttl=20)).hold("a"):
    unrenewed = locker.locks()
    while locker.locks() == unrenewed:  # by then every thread is at work
        time.sleep(0.05)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)  # which ends the process if another thread takes it
    signal.sigwait([signal.SIGUSR1])
"""
    subprocess.run([sys.executable, "-c", script, postgresql.new_database()], check=True)


def test_a_password_function_runs_with_the_applications_mask(mysql):
    """Its subprocesses inherit the mask."""
    masks = []

    def password():
        masks.append(blocked())
        return PASSWORD

    locker = Locker(mysql.new_database(), engine_options={"connect_args": {"password": password}})
    done = []
    thread = Background("test", lambda: done.append((blocked(), locker.locks())) or float("inf"))
    before = signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])
    thread.run_by(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    ((own_mask, _),) = wait_until(lambda: done)
    assert signal.SIGTERM in own_mask
    assert masks == [{signal.SIGUSR2}]


@pytest.mark.parametrize(
    "patch",
    ["from gevent import monkey; monkey.patch_all()", "import eventlet; eventlet.monkey_patch()"],
    ids=["gevent", "eventlet"],
)
def test_green_threads_leave_the_main_threads_mask_alone(tmp_path, patch):
    script = f"""{patch}
import signal, sys, time, celery_dblock
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
with celery_dblock.Locker(sys.argv[1]).hold("a"):
    time.sleep(0.1)  # which lets the green threads start
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == {{signal.SIGUSR2}}
"""
    url = f"sqlite:///{tmp_path}/locks.db"
    subprocess.run([sys.executable, "-c", script, url], check=True, cwd=ROOT)
