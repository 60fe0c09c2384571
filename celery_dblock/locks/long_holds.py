"""Warns of locks that have been held for long, since a hung task is renewed for ever."""

import logging
from collections.abc import Sequence
from time import monotonic

from ..db import keys
from ..db.records import Grant, describe_refusal
from ..db.store import Store, batches

logger = logging.getLogger("celery_dblock")


class LongHolds:
    def __init__(self, store: Store) -> None:
        self.warn_after: float | None = None
        self._store = store
        self._warnings: dict[str, int] = {}  # how many periods each owner has been warned of

    def check(self, grants: Sequence[Grant]) -> None:
        if not self.warn_after:
            return
        now, due = monotonic(), {}
        self._warnings = {g.owner: n for g in grants if (n := self._warnings.get(g.owner))}
        for grant in grants:
            periods = int((now - grant.known_since) / self.warn_after)
            key = next(iter(grant.tokens))  # one warning speaks for all of a lease's tags
            is_lock = keys.kind_of(key) in (keys.LOCK, keys.SHARE)
            if is_lock and periods > self._warnings.get(grant.owner, 0):
                due[key] = grant.owner, periods
        for batch in batches(list(due)):
            for row in self._store.read(batch):  # a grant has neither the tag's text nor the task's
                owner, periods = due[row.key]
                self._warnings[owner] = periods
                if row.owner == owner and row.running:
                    logger.warning(
                        "%s, and has been for %d s. If it is stuck, 'dblock release' stops it",
                        *(describe_refusal([row]), row.age),
                    )
