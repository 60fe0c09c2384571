"""An app made of the tasks in docs/migrating.md, with work in place of each ``...``."""

import ast
import re

from celery import Celery, current_task

import celery_dblock

from .journal import Journal
from .processes import ROOT
from .waiting import wait_until


def build(plan):
    app = Celery("recipes", set_as_current=False)
    app.conf.update(plan["conf"])
    journal = Journal(plan["folder"])

    def work():
        journal.write("start", id=current_task.request.id, args=current_task.request.args)
        wait_until(journal.is_open, 200)
        journal.write("end")

    page = (ROOT / "docs" / "migrating.md").read_text()
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M))
    code = code.replace("...", "work()").replace("@app.task", "@app.task(shared=False)")
    functions = [node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]
    names = {**vars(celery_dblock), "__name__": "recipes", "app": app, "work": work}
    exec(compile(ast.Module(functions, []), "migrating.md", "exec"), names)
    return app
