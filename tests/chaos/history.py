"""A run's events, indexed for the checker."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import inf

# The faults by what they can cause. "crash" is a worker that ended with no help.
KILLS = {"kill_child", "kill_main", "vanish", "warm_shutdown", "crash"}
CUTS_BROKER = {"cut_broker", "redeliver", "kill_broker", "restart_broker"}
CUTS_DATABASE = {"partition", "lose_reply", "kill_keeper", "freeze", "stop_child"}
CUTS_DATABASE |= {"kill_mysql", "refuse_logins", "fail_over"}


@dataclass(frozen=True)
class Configuration:
    broker: str
    acks_late: bool
    has_backend: bool

    def __str__(self):
        acks, backend = "late" if self.acks_late else "early", "" if self.has_backend else "no"
        return f"{self.broker}-{acks}-{backend}backend"


def attempt(event):
    return event.id, event.retries


class History:
    def __init__(self, events, configuration):
        self.configuration = configuration
        self.excused = Counter()
        self._by_kind, self._by_id = defaultdict(list), defaultdict(list)
        for event in sorted(events, key=lambda event: event.at):
            self._by_kind[event.kind].append(event)
            self._by_id[event.kind, getattr(event, "id", None)].append(event)
        # A section lasts from a body's start to its last sign of work, or its subprocess's.
        self.last_work = {e.run: e.at for kind in ("start", "work") for e in self.all(kind)}

    def all(self, kind):
        return self._by_kind[kind]

    def of(self, kind, message):
        """The events of this message's attempt."""
        return [e for e in self._by_id[kind, message.id] if e.retries == message.retries]

    def was_stored(self, sent):
        return any(event.at > sent.before for event in self._by_id["stored", sent.id])

    def faults(self, names, since, until=inf, worker=None):
        """Those that were at work at some time in between, on this worker if one is given."""
        return [
            fault
            for fault in self.all("fault")
            if fault.name in names
            and fault.since <= until
            and fault.at >= since
            and worker in (None, *fault.reaches)
        ]

    def excuse(self, why):
        self.excused[why] += 1
        return True
