"""Earlier releases, from this repository's history."""

import io
import subprocess
import tarfile

from .processes import ROOT

FORMAT_1 = "c8c628e"  # release 0.1.1


def unpack(commit, root):
    """Returns the options with which a deployment starts a worker of that release."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(root, filter="data")
    (installed := root / "installed").mkdir()  # a keeper looks in the working directory last
    (root / "celery_dblock").rename(installed / "celery_dblock")
    return {"root": root, "env": {"PYTHONPATH": str(installed)}}
