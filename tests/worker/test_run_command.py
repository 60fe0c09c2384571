"""``dblock run``, as a real process around real commands."""

import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from celery_dblock import Locker
from celery_dblock.cli import dblock
from tests.support.processes import Process, is_alive
from tests.support.waiting import stays_true, wait_until

# A shell, its child, and an orphan in a session of its own.
FAMILY = "(setsid sleep 200 & echo $! >pids); sleep 200 & echo $! $$ >>pids; touch ready; wait"


@pytest.fixture
def url(mysql):
    return mysql.new_database()


@pytest.fixture
def command(url, tmp_path):
    (tmp_path / "proj.py").write_text(
        f"import celery\napp = celery.Celery()\napp.conf.update(dblock_url={url!r}, dblock_ttl=6)"
    )
    return [sys.executable, "-m", "celery", "-A", "proj", "dblock", "run", "tag"]


@pytest.fixture
def run(command, tmp_path):
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 60}
    return lambda *words, **more: subprocess.run([*command, *words], **options, **more)


@pytest.fixture
def start(command, tmp_path):
    """Returns the process, and those that the script names in the file "pids"."""
    started, members = [], []

    def start(script, *options):
        words = [*command, *options, "--", "sh", "-c", script]
        started.append(process := Process(words, tmp_path / "log", cwd=tmp_path))
        if "pids" in script:
            wait_until((tmp_path / "ready").exists, 60)
            members.extend(psutil.Process(int(p)) for p in (tmp_path / "pids").read_text().split())
        return process, members

    yield start
    for process in started:
        process.destroy()
    for member in filter(is_alive, members):
        member.kill()


def exit_code(process):
    wait_until(lambda: process.exit_code() is not None)
    return process.exit_code()


def test_it_holds_the_tag_and_passes_on_the_streams_and_the_status(run, command, locker):
    listing = f"{' '.join(command[:-2])} list; cat; exit 3"
    done = run("--", "sh", "-c", listing, input="typed")
    assert (done.returncode, done.stderr, locker.locks()) == (3, "", [])
    assert done.stdout.splitlines()[1].split()[:3] == ["tag", "dblock", "run"]
    assert done.stdout.endswith("typed")


def test_a_held_tag_gives_75_unless_it_comes_free_within_the_wait(run, start, locker, tmp_path):
    lease = locker.try_acquire("tag")
    waiting, _ = start("touch ran", "--wait", "100")
    refused = run("--wait", "0.5", "--", "touch", "ran")
    assert (refused.returncode, (tmp_path / "ran").exists()) == (75, False)
    assert "'tag' is held by" in refused.stderr
    lease.release()
    assert (exit_code(waiting), (tmp_path / "ran").exists()) == (0, True)


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        (["--", "./absent"], 127, "cannot run './absent'"),
        (["--", "./proj.py"], 126, "Permission denied"),
        (["--wait", "nan", "--", "true"], 1, "--wait must be"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_lock(run, locker, words, status, says):
    done = run(*words)
    assert (done.returncode, len(done.stderr.splitlines()), locker.locks()) == (status, 1, [])
    assert says in done.stderr


def test_signals_reach_the_command_which_keeps_the_tag_until_it_ends(start, locker, tmp_path):
    process, family = start(
        "trap 'touch usr1' USR1; trap 'touch term' TERM; "
        f"{FAMILY}; until [ -e done ]; do sleep 0.05; done; exit 4"
    )
    for name, number in (("usr1", signal.SIGUSR1), ("term", signal.SIGTERM)):
        process.signal_main(number)
        wait_until((tmp_path / name).exists)
    assert len(locker.locks()) == 1
    (tmp_path / "done").touch()
    assert (exit_code(process), locker.locks()) == (4, [])
    assert not any(map(is_alive, family))


def test_ctrl_c_reaches_the_command_once(command, tmp_path):
    script = (
        "import pathlib, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [2]); pathlib.Path('ready').touch()\n"
        "signal.sigwait([2]); sys.exit(2 if signal.sigtimedwait([2], 1) else 1)"
    )
    keyboard, terminal = pty.openpty()
    words = ["setsid", "--ctty", "--wait", *command, "--", sys.executable, "-c", script]
    with subprocess.Popen(words, stdin=terminal, cwd=tmp_path) as process:
        wait_until((tmp_path / "ready").exists, 60)
        os.write(keyboard, b"\x03")
    os.close(keyboard), os.close(terminal)
    assert process.returncode == 1


@pytest.mark.parametrize(("trap", "status"), [("", 143), ("trap '' TERM;", 137)])
def test_release_returns_once_the_command_and_its_descendants_are_gone(start, url, trap, status):
    process, family = start(trap + FAMILY)
    assert CliRunner().invoke(dblock, ["--url", url, "release", "tag", "-y"]).exit_code == 0
    assert not any(map(is_alive, family))
    assert exit_code(process) == status
    assert "was stopped to free 'tag'" in process.logs()


def test_a_lost_lease_stops_the_command_and_is_never_a_success(start, locker):
    process, family = start("trap 'exit 0' TERM;" + FAMILY)
    locker.force_release("tag")
    assert exit_code(process) == 1
    assert not any(map(is_alive, family))
    assert "was lost" in process.logs()


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_if_it_is_killed_the_tag_comes_free_only_after_the_command(start, url, kill):
    process, family = start(FAMILY)
    process.family()
    kill(process.pid, signal.SIGKILL)
    with Locker(url).hold("tag", wait=30):
        assert not any(map(is_alive, family))


def test_a_command_that_ends_by_itself_may_leave_a_daemon(start):
    process, (daemon,) = start("setsid sleep 200 & echo $! >pids; touch ready")
    assert exit_code(process) == 0
    assert stays_true(lambda: is_alive(daemon), 0.5)
