"""Makes the virtual environments that the scripts run in. Needs only Python."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def prepare(name, *requirements, python=sys.executable):
    """Returns the interpreter of .venv/NAME, with the package and the requirements installed."""
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("This needs Python 3.10 or later.")
    tools, home = ROOT / ".venv" / "uv", ROOT / ".venv" / name
    uv = tools / "bin" / "uv"
    if not uv.exists():
        print("Installing into .venv ...", flush=True)
        venv.create(tools, with_pip=True, clear=True)
        run(tools / "bin" / "python", "-m", "pip", "install", "-qq", "uv")
    run(uv, "venv", "-q", "--allow-existing", "--python", python, home)
    interpreter = home / "bin" / "python"
    run(uv, "pip", "install", "-q", "--python", interpreter, "-e", ".", *requirements)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each worker would compile Celery anew
    return interpreter


def run(*command):
    status = subprocess.call([str(word) for word in command], cwd=ROOT)
    if status:
        sys.exit(status)


def hand_over(*command):
    os.chdir(ROOT)
    os.execv(command[0], [str(word) for word in command])


def test_groups(arguments):
    return ["--group", "test", *(["--group", "debian"] if "--all" in arguments else [])]


def run_tests(python, arguments):
    """Most tests wait on other processes, so three run at a time; those that cannot come last."""
    chosen = "not alone" if "--all" in arguments else "not alone and not debian"
    pytest = (python, "-m", "pytest", "-q", "--tb=short", "--durations=5")
    run(*pytest, "-n", "3", "--dist", "worksteal", "-m", chosen)
    run(*pytest, "-m", chosen.removeprefix("not "))
