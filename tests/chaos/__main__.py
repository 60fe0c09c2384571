import argparse
import logging
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from math import ceil
from pathlib import Path

from . import __doc__ as summary
from .history import Configuration
from .run import run

CONFIGURATIONS = {
    str(each := Configuration(broker, acks_late, has_backend)): each
    for acks_late, has_backend, broker in product(
        (True, False), (True, False), ("rabbitmq", "redis")
    )
}


def parse():
    parser = argparse.ArgumentParser("scripts/chaos", description=summary)
    add = parser.add_argument
    add("--only", nargs="+", choices=CONFIGURATIONS, metavar="NAME", help="of: %(choices)s")
    add("--sections", type=int, default=100_000, help="in all (default: %(default)s)")
    add("--faults", type=int, default=1000, help="in all (default: %(default)s)")
    add("--jobs", type=int, default=2, help="configurations at once (default: %(default)s)")
    add("--seed", type=int, default=1, help="fixes the load and the order of faults")
    add("--keep", action="store_true", help="keep the histories and logs of a clean run too")
    return parser.parse_args()


def listed(counts):
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items())) or "none"


def report(name, outcome):
    print(
        f"{name}: {outcome.sections.total()} critical sections, {outcome.faults.total()} faults, "
        f"{len(outcome.violations)} violations, {outcome.seconds:.0f} s",
        f"sections: {listed(outcome.sections)}",
        f"faults: {listed(outcome.faults)}",
        f"excused: {listed(outcome.excused)}",
        f"violations: {listed(Counter(found.partition(':')[0] for found in outcome.violations))}",
        *outcome.violations[:20],
        sep="\n  ",
        flush=True,
    )


def main():
    options, began = parse(), time.monotonic()
    names = list(dict.fromkeys(options.only or CONFIGURATIONS))
    share = ceil(options.sections / len(names)), ceil(options.faults / len(names))
    root, totals = Path(tempfile.mkdtemp(prefix="dblock-chaos-")), Counter()
    print(f"Seed {options.seed}. The histories and the workers' logs are in {root}", flush=True)
    logging.basicConfig(filename=root / "senders.log")
    with ProcessPoolExecutor(options.jobs) as processes:
        runs = {}
        for name in names:
            (root / name).mkdir()
            runs[processes.submit(run, root / name, CONFIGURATIONS[name], options.seed, *share)] = (
                name
            )
        for future in as_completed(runs):
            if error := future.exception():
                print(
                    f"{runs[future]} did not finish:",
                    *traceback.format_exception(error),
                    flush=True,
                )
                totals["unfinished"] += 1
                continue
            report(runs[future], outcome := future.result())
            totals["critical sections"] += outcome.sections.total()
            totals["faults"] += outcome.faults.total()
            totals["violations"] += len(outcome.violations)
    print(f"In all: {listed(totals)}; {time.monotonic() - began:.0f} s")
    if totals["violations"] or totals["unfinished"]:
        sys.exit(f"Kept {root}")
    if not options.keep:
        shutil.rmtree(root)


if __name__ == "__main__":
    main()
