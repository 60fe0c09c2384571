"""Which waiters this worker can run: those of its tasks, queues and broker."""

from collections.abc import Callable
from itertools import product
from time import monotonic
from typing import Any

from ..db import keys, polling
from ..db.lanes import ROUTE_LIFE, Waiter, route_of
from ..db.store import Store

_ALIAS_LIFE = 30 * 86400


class Routes:
    def __init__(self, app: Any, broker_name: str, call: Callable[..., Any]) -> None:
        self.queues: set[str] = set()
        self.broker_names = frozenset([broker_name])  # and those by which senders know it
        self._app = app
        self._call = call
        self._alias_prefix = f"{keys.ALIAS}{broker_name}:"
        self._advertise_at = 0.0

    def serves(self, waiter: Waiter) -> bool:
        is_here = waiter.broker in self.broker_names and waiter.queue in self.queues
        return is_here and waiter.task_name in self._app.tasks

    def add_alias(self, name: str) -> None:
        """The table keeps it, for this worker's peers and successors."""
        self._call(Store.mark, {self._alias_prefix + name: _ALIAS_LIFE})
        self.broker_names |= {name}

    def advertise(self) -> None:
        """Now and then, mark the stored routes that it serves, or they would look stranded."""
        if monotonic() < self._advertise_at:
            return
        aliases = self._call(Store.read, (), [self._alias_prefix])
        self.broker_names |= {row.key.removeprefix(self._alias_prefix) for row in aliases}
        everything = product(self.broker_names, self.queues, list(self._app.tasks))
        served = {route_of(*route) for route in everything}
        routes = served.intersection(self._call(polling.routes))
        self._call(Store.mark, {keys.ROUTE + route: ROUTE_LIFE for route in routes})
        self._advertise_at = monotonic() + ROUTE_LIFE / 3
