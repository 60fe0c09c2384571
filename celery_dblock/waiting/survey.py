"""Reads what ``schedule`` needs to know of some tags, at a cost that no queue's length raises."""

from collections import Counter
from collections.abc import Collection
from math import ceil
from typing import NamedTuple

from ..db import polling
from ..db.lanes import Waiter
from ..db.records import Holders
from ..db.store import SPANS_PER_READ, Store, batches

MOST_TAGS = 100  # in one statement
FEW_LANES, MANY_LANES = 12, 1000
_ROUNDS = 4


class Survey(NamedTuple):
    heads: list[Waiter]
    holders: Holders
    tags: dict[str, str]  # the text of each tag whose waiters were read, by its digest
    crowded: set[str]  # those of the asked tags that have more lanes than were read
    statements: int


def survey(store: Store, digests: Collection[str], lanes: int = FEW_LANES) -> Survey:
    """The lanes' heads and the holders, of these tags and of the others that their waiters want.

    A tag with more than so many lanes also gives its very first waiters, whatever their lanes.
    Heads are read before holders: a waiter that starts meanwhile is seen twice, and never missed.
    """
    heads: list[Waiter] = []
    crowded: set[str] = set()
    read: set[str] = set()
    unread, statements = sorted(digests), 0
    for depth in range(_ROUNDS):
        if depth > 1 and len(unread) > MOST_TAGS:
            break
        most = FEW_LANES if depth else lanes
        for batch in batches(unread, MOST_TAGS):
            found, statements = polling.heads(store, batch, most), statements + 1
            counts = Counter(head.digest for head in found)
            if full := [digest for digest, count in counts.items() if count >= most]:
                found += polling.first(store, full, FEW_LANES)
                crowded.update(full)
                statements += 1
            heads += found
        read.update(unread)
        unread = sorted({lock.digest for head in heads for lock in head.wanted} - read)
    wanted = {lock.digest for head in heads for lock in head.wanted}
    statements += ceil(2 * len(wanted) / SPANS_PER_READ)
    tags = {head.digest: head.tag for head in heads}
    return Survey(heads, store.holders(wanted), tags, crowded & set(digests), statements)
