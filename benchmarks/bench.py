"""What all benchmarks share: servers, scratch space and the chart."""

import multiprocessing
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import servers
from tests.support.programs import program
from tests.support.proxy import Proxy


class Bench:
    def __init__(self, stack):
        self.mysql = stack.enter_context(servers.MySQL())
        self.redis = stack.enter_context(servers.Redis())
        self.chart = {}
        self._scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="dblock-bench-"))

    @property
    def other_databases(self):
        try:
            program("mariadbd")
        except RuntimeError as error:
            print(f"Leaving MariaDB out: {error}")
            return servers.PostgreSQL, servers.SQLite
        return servers.MariaDB, servers.PostgreSQL, servers.SQLite

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._scratch))

    @contextmanager
    def delayed(self, url):
        """The URL through a proxy, in a process of its own, that adds 1 ms to each round trip."""
        fork = multiprocessing.get_context("fork")
        answer = fork.SimpleQueue()
        proxy = fork.Process(target=_serve, args=(url, answer), daemon=True)
        proxy.start()
        try:
            yield answer.get()
        finally:
            proxy.kill()

    def near_and_far(self):
        yield "loopback", self.mysql.new_database()
        with self.delayed(self.mysql.new_database()) as url:
            yield "+1 ms", url

    def draw(self, path):
        from matplotlib.figure import Figure

        figure = Figure(figsize=(12, 3.2), layout="constrained")
        panels = figure.subplots(1, len(self.chart), squeeze=False)[0]
        for axes, (title, values) in zip(panels, self.chart.items(), strict=True):
            colours = ["#1f6fb2" if name == "celery-dblock" else "#b8bec4" for name in values]
            axes.bar_label(axes.barh(list(values), values.values(), color=colours), fmt=" %.2f")
            axes.set_title(title, fontsize=10, loc="right")
            axes.margins(x=0.12)
            axes.invert_yaxis()
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=90)


def _serve(url, answer):
    answer.put(Proxy(url, delay=0.001).url)
    time.sleep(86400)
