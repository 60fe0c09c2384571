import itertools
import random
from statistics import median
from time import perf_counter

_numbers = itertools.count()


def new_tag():
    return f"order:{next(_numbers)}"


def timed(action):
    began = perf_counter()
    action()
    return perf_counter() - began


def medians(actions, rounds=40, each=25):
    """Median seconds per call of each action. The first round only warms up."""
    samples = {name: [] for name in actions}
    order, dice = list(actions), random.Random(0)
    for number in range(rounds + 1):
        dice.shuffle(order)
        for name in order:
            times = [timed(actions[name]) for _ in range(each)]
            samples[name] += times if number else []
    return {name: median(times) for name, times in samples.items()}


def cycle(lock, tag=None):
    def action():
        with lock(tag or new_tag()):
            pass

    return action


def show(title, columns, rows):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for row in rows:
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def show_ratios(title, times):
    base = next(iter(times.values()))
    show(title, ["", "ms", "over the first"], [[n, s * 1000, s / base] for n, s in times.items()])
