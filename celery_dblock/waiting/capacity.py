"""How many waiters this worker should fetch just now."""

from collections import deque
from time import monotonic
from typing import Any

# A busy worker leaves a waiter to idle ones for this long, unless it would start it as soon.
_COURTESY = 1.0


def is_stopping(consumer: Any) -> bool:
    state = consumer.controller.state
    return any(
        code is not None and code is not False
        for code in (state.should_stop, state.should_terminate)
    )


class Capacity:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._state = consumer.controller.state
        self._fetched = 0
        self._samples = deque([(monotonic(), self._started)])
        self._ready_since: tuple[float, int] | None = None

    @property
    def _started(self) -> int:
        """Of the broker's tasks. Its own waiters show no backlog."""
        return int(self._state.all_total_count[0]) - self._fetched

    @property
    def _slots(self) -> int:
        pool = self._consumer.pool
        # Older versions of the gevent pool count only the greenlets that are running.
        size = max(pool.limit, pool.num_processes) if pool.is_green else pool.num_processes
        return int(self._consumer.controller.max_concurrency or size)

    @property
    def free_slots(self) -> int:
        return self._slots - len(self._state.reserved_requests)

    def room(self, in_transit: int, unstarted: int, are_ready: bool) -> int:
        """``in_transit`` have yet to reach the consumer, and ``unstarted`` their bodies."""
        now, started = monotonic(), self._started
        if now > self._samples[-1][0] + _COURTESY / 4:
            self._samples.append((now, started))
        while len(self._samples) > 1 and self._samples[0][0] < now - _COURTESY:
            self._samples.popleft()
        self._ready_since = (self._ready_since or (now, started)) if are_ready else None

        free = self.free_slots - in_transit
        if free > 0:
            return free
        # A standing backlog never leaves a slot free. But only a worker whose tasks do end may
        # fetch, or a long one would keep the lock idle.
        is_quick = free < 0 and started - self._samples[0][1] >= -free
        since, started_then = self._ready_since or (now, started)
        is_overdue = now > since + _COURTESY and started > started_then + unstarted
        return max(0, self._slots - unstarted) if is_quick or is_overdue else 0

    def note_fetch(self) -> None:
        self._fetched, self._ready_since = self._fetched + 1, None
