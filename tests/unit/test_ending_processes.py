import os
import subprocess
import sys
import time
from uuid import uuid4

import psutil
import pytest

from celery_dblock.keeper import marks, processes
from tests.support.processes import is_alive
from tests.support.waiting import wait_until


@pytest.fixture
def mark():
    return marks.of_owner(uuid4().hex)


@pytest.fixture
def spawn():
    started = []

    def spawn(*command, mark=marks.NONE, **options):
        before = marks.put(mark)
        try:
            started.append(subprocess.Popen(command, **options))
        finally:
            marks.put(before)
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.wait()


def test_a_tree_ends_whole_and_no_part_of_it_goes_on_to_its_next_step(spawn, tmp_path):
    line = "sleep 100 | (cat; touch finished); touch next"
    shell, other = spawn("sh", "-c", line, cwd=tmp_path), spawn("sleep", "100")
    root = psutil.Process(shell.pid)
    wait_until(lambda: len(root.children(recursive=True)) == 3)
    tree = [root, *root.children(recursive=True)]
    assert processes.end_tree(shell.pid)
    assert not list(filter(is_alive, tree))
    assert not list(tmp_path.iterdir())
    assert other.poll() is None


def test_a_process_that_keeps_changing_its_pid_is_caught(spawn, mark):
    code = "import os\nprint(flush=True)\nfor _ in range(20000):\n if os.fork(): os._exit(0)"
    for _ in range(5):
        hopper = spawn(sys.executable, "-Sc", code, mark=mark, stdout=subprocess.PIPE)
        with hopper.stdout as output:
            output.readline()
            hopper.wait()
            assert processes.end_marked({mark})
            os.set_blocking(output.fileno(), False)
            assert os.read(output.fileno(), 1) == b""  # nobody is left who could write


def test_a_process_that_has_taken_over_a_pid_gets_no_signal(spawn, mark, monkeypatch):
    """The search saw a marked process under this pid, which then ended."""
    other = spawn("sleep", "100")
    monkeypatch.setattr(marks, "find", lambda _: [other.pid])
    assert processes.end_marked({mark})
    assert psutil.Process(other.pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)


def test_a_mark_is_read_where_prlimit_is_refused(spawn, mark, monkeypatch):
    """As it is for a process that runs a setuid program, or has changed its user."""
    marked, other = spawn("sleep", "100", mark=mark), spawn("sleep", "100")

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(marks, "prlimit", refuse)
    assert (marks.read(marked.pid), marks.read(other.pid)) == (mark, marks.NONE)


SLOW_FORK = """
import mmap, os, sys
memory = mmap.mmap(-1, 2**28, mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_NOHUGEPAGE)
memory[::4096] = bytes(2**16)  # so many pages make a fork take milliseconds
print(flush=True)
if pid := os.fork():
    print(pid, flush=True)
sys.stdin.read()
"""


def test_marking_a_running_process_reaches_a_fork_that_is_under_way(spawn, mark):
    for _ in range(5):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with spawn(sys.executable, "-Sc", SLOW_FORK, **pipes) as parent:
            parent.stdout.readline()
            time.sleep(0.0003)  # into the fork, though any other moment must do as well
            processes.mark_tree(mark, parent.pid)
            assert marks.read(int(parent.stdout.readline())) == mark
