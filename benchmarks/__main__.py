import argparse
import os
import platform
import signal
from contextlib import ExitStack
from importlib.metadata import version

from . import __doc__ as summary
from . import locker, on_call, scale, waiting, workers
from .bench import Bench

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(locker.take_and_release, locker.options, locker.hand_off, locker.capacity),
        *(workers.slot_time, workers.throughput, workers.last_release, workers.endurance),
        *(workers.killed_child, waiting.queue, waiting.many_waiters, waiting.many_tags),
        *(waiting.flow_control, on_call.waiters, on_call.django_admin),
        *(scale.sending, scale.include_args, scale.command_line, scale.large_table),
    )
}


def main():
    parser = argparse.ArgumentParser("scripts/benchmark", description=summary)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--chart", metavar="PNG", help="draw take_and_release and throughput")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("celery", "SQLAlchemy", "PyMySQL"))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {libraries}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    with ExitStack() as stack:
        bench = Bench(stack)
        for name in arguments.names or BENCHMARKS:
            BENCHMARKS[name](bench)
        if arguments.chart and bench.chart:
            bench.draw(arguments.chart)


if __name__ == "__main__":
    main()
