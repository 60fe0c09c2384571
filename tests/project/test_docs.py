"""Each page's Python examples run as one module, on real servers in place of the made-up ones."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_EVERY_TASK = """

def test_every_task_runs_under_its_lock():
    import inspect
    from celery_dblock.signals import lock_acquired

    acquired = []
    lock_acquired.connect(lambda sender, **_: acquired.append(sender), weak=False)
    for task in app.tasks.values():
        if task.__module__ == __name__:
            task.apply([7] * len(inspect.signature(task.run).parameters)).get()
            assert acquired[-1] is task
"""


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, mysql, redis, tmp_path):
    code = "\n\n".join(EXAMPLE.findall(page.read_text()))
    code = re.sub(r"mysql(\+pymysql)?://app:secret@db/locks", mysql.new_database(), code)
    code = code.replace("redis://localhost", redis.url)
    (module := tmp_path / "test_page.py").write_text(code + RUN_EVERY_TASK)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:celery", module]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
