"""What tasks did, in a file that all processes append to. It needs no broker and no database."""

import json
import os
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from .waiting import wait_until


class Journal:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._path = self.folder / "journal"
        self._events = []
        self._counts = Counter()
        self._read_to = 0

    def write(self, kind, **details):
        line = json.dumps({"kind": kind, "at": time.monotonic(), "pid": os.getpid(), **details})
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            os.write(file, line.encode() + b"\n")
        finally:
            os.close(file)

    def count(self, kind):
        self._catch_up()
        return self._counts[kind]

    def _catch_up(self):
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._read_to)
                whole, newline, _ = file.read().rpartition(b"\n")
            self._read_to += len(whole + newline)
            new = [SimpleNamespace(**json.loads(line)) for line in whole.splitlines()]
            self._events += new
            self._counts.update(event.kind for event in new)

    def events(self, kind=None, **wanted):
        self._catch_up()
        return [
            event
            for event in self._events
            if kind in (None, event.kind)
            and all(getattr(event, name, None) == value for name, value in wanted.items())
        ]

    def wait(self, kind, count=1, timeout=30, **wanted):
        """The count-th such event."""
        what = f"{count} of {kind} {wanted}"
        return wait_until(lambda: self.events(kind, **wanted)[count - 1 :], timeout, what)[0]

    def open_gate(self, name="gate"):
        (self.folder / name).touch()

    def is_open(self, name="gate"):
        return (self.folder / name).exists()

    def most_at_once(self, **wanted):
        running = most = 0
        for event in sorted(self.events(**wanted), key=lambda event: event.at):
            running += {"start": 1, "end": -1}.get(event.kind, 0)
            most = max(most, running)
        return most
