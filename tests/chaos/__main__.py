import argparse
import shutil
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from . import __doc__ as summary
from .run import run

parser = argparse.ArgumentParser("scripts/chaos", description=summary)
parser.add_argument("--seed", type=int, default=1, help="fixes the load and the order of faults")
parser.add_argument("--sections", type=int, default=20_000)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--broken", action="store_true", help="break the lock, to test the checker")
folder = Path(tempfile.mkdtemp(prefix="dblock-chaos-"))
violations = run(folder, **vars(parser.parse_args()), report=partial(print, flush=True))
if violations:
    kinds = Counter(violation.partition(":")[0] for violation in violations)
    print(*violations[:20], sep="\n")
    sys.exit(f"{dict(kinds)}\nThe history and the workers' logs are in {folder}")
shutil.rmtree(folder)
