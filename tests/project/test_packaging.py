import shutil
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from tests.support.processes import ROOT

TYPED_USE = """
from celery import Celery, shared_task
from celery_dblock import Locker, single_instance

app = Celery()

@shared_task
@single_instance(tag="order:{order_id}", on_conflict="queue")
def settle(order_id: int) -> str:
    return ""

@single_instance
def bare(name: str) -> int:
    return 0

reveal_type(settle(1))
reveal_type(bare("a"))
settle.delay("one")
bare(1)
single_instance(on_conflict="wait")
with Locker("sqlite://").hold("a") as lease:
    reveal_type(lease.token)
"""


def uv(*arguments):
    subprocess.run([find_uv_bin(), "-q", *arguments], check=True)


@pytest.fixture
def wheel(tmp_path):
    uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
    (built,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(built).namelist()
    assert all(name.startswith(("celery_dblock/", "celery_dblock-")) for name in names)
    assert "celery_dblock/py.typed" in names
    return str(built)


@pytest.fixture
def git_url(tmp_path):
    """Of a copy, so that it has what is not committed yet."""
    shutil.copytree(ROOT / "celery_dblock", (copy := tmp_path / "repository") / "celery_dblock")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    return f"git+file://{copy}"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_install_outside_the_checkout_does_the_main_job(request, source, tmp_path, mysql):
    python = tmp_path / "venv" / "bin" / "python"
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    uv("pip", "install", "--python", python, request.getfixturevalue(source))
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    url = mysql.new_database()
    subprocess.run([python, "-m", "scripts.demo_show", url], cwd=tmp_path, check=True)
    subprocess.run([python.with_name("celery-dblock"), "--url", url, "check"], check=True)


def test_type_checkers_see_through_the_decorator(tmp_path):
    (use := tmp_path / "use.py").write_text(TYPED_USE)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-error-summary", use]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    lines = [line.replace("builtins.", "") for line in output.splitlines()]
    assert [line.split('"')[1] for line in lines if "Revealed" in line] == ["str", "int", "int"]
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["18", "19", "20"]
