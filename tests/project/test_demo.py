import subprocess
import sys

import pytest
from sqlalchemy import create_engine, inspect

from tests.support.processes import ROOT, free_port


def demo(*arguments):
    command = [sys.executable, "-m", "scripts.demo_show", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("on_mysql", [False, True])
def test_the_demo_shows_skips_a_freed_lock_and_waiters(request, on_mysql):
    urls = [request.getfixturevalue("mysql").new_database()] if on_mysql else []
    done = demo(*urls)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("skipped") == 4
    assert "its lock was free" in done.stdout
    assert done.stdout.count("shipped by three") == 5
    assert all(inspect(create_engine(url)).get_table_names() == [] for url in urls)


def test_the_demo_fails_in_one_line_without_its_database():
    done = demo(f"mysql://app:secret@127.0.0.1:{free_port()}/locks")
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1
