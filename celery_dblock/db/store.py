"""The statements on the lock table, other than the take. Each is one autocommit round trip."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import StoreUnavailable
from . import keys
from .records import MICROSECONDS, Grant, Holders, Row, escape, unescape

if TYPE_CHECKING:
    from .connections import Connections

BATCH = 2000
PURGE_BATCH = 500
PAGE = 25_000
# A freed row stays this long, so that a take which began earlier still finds its token.
PURGE_AFTER = 10 * MICROSECONDS
LONGEST_COUNTED_LINE = 5000


class Line(NamedTuple):
    now: int
    ahead: int
    at_front: int
    holders: Holders  # read only if somebody is ahead


class Slots(NamedTuple):
    taken: set[str]
    mine: list[str]
    highest_token: int


class Store:
    def __init__(self, connections: "Connections") -> None:
        self.connections = connections
        self.sql = connections.database.dialect
        self._run = connections.execute
        self._released = (
            f"owner = '', ttl = 0, expires_at = {self.sql.least}(expires_at, {self.sql.now})"
        )
        self._release = self.sql.update(self._released, "lock_key = %s AND owner = %s", wait=True)

    def rows(self, row_keys: Sequence[str]) -> dict[str, Row]:
        found = self._select(f"lock_key IN ({_marks(len(row_keys))})", row_keys)
        return {row.key: row for row in found}

    def holders(self, key: str) -> Holders:
        """The rows of this key's tag and kind that are taken."""
        taken = f"lock_key BETWEEN %s AND %s AND {self.sql.taken}"
        return self._select(taken, keys.span(keys.family(key)))

    def slots(self, key: str, owner: str, cooled_task_id: str | None) -> Slots:
        """Sums up a tag's slots. The cooldown of ``cooled_task_id`` counts as the owner's."""
        sql = self.sql
        mine = f"owner = %s OR (task_id = %s AND NOT {sql.running})"
        state = f"CASE WHEN NOT {sql.taken} THEN 'free' WHEN {mine} THEN 'mine' ELSE 'taken' END"
        lines = self._run(
            f"SELECT {sql.joined('lock_key', state, 'token')} FROM {sql.table} "
            f"WHERE lock_key BETWEEN %s AND %s "
            f"UNION ALL SELECT {sql.joined('0', '0', sql.now)}",
            (owner, cooled_task_id and escape(cooled_task_id), *keys.span(keys.family(key))),
        ).rows
        slots = [line.split("\t") for (line,) in lines]
        return Slots(
            {key for key, state, _ in slots if state == "taken"},
            [key for key, state, _ in slots if state == "mine"],
            max(int(token) for *_, token in slots),
        )

    def page(self, after: str) -> list[Row]:
        """The next taken rows of every kind."""
        taken = f"lock_key > %s AND {self.sql.taken}"
        return self._select(f"{taken} ORDER BY lock_key LIMIT {PAGE}", (after,))

    def owned_by(self, prefix: str) -> list[Row]:
        held = f"SUBSTR(owner, 1, {len(prefix)}) = %s AND {self.sql.running}"
        return self._select(held, (prefix,), maintenance=True)

    def line(self, key: str, lock_key: str) -> Line:
        """Counts the waiters before this one. Those at the front have a ``held_until``."""
        ((now, ahead, at_front),) = self._run(
            f"SELECT {self.sql.now}, COUNT(*), COUNT(CASE WHEN marked > 0 THEN 1 END) "
            f"FROM (SELECT held_until - acquired_at AS marked FROM {self.sql.table} "
            f"WHERE lock_key > %s AND lock_key < %s AND {self.sql.running} "
            f"LIMIT {LONGEST_COUNTED_LINE}) AS waiters",
            (keys.family(key), key),
        ).rows
        return Line(now, ahead, at_front, self.holders(lock_key) if ahead else [])

    def renew(self, grants: Sequence[Grant], *, wait: bool = False) -> dict[str, int] | None:
        """None if all were renewed; else the microseconds left to each owner that is still held.

        Without ``wait``, a row that is locked just now keeps the time that it had.
        """
        now = self.sql.now
        where, parameters = _owned(grants)
        held = f"{where} AND {self.sql.running}"
        renewal = self.sql.update(
            f"expires_at = {self.sql.greatest}(expires_at, {now} + ttl)", held, wait=wait
        )
        if self._run(renewal, parameters, maintenance=not wait).matched == len(grants):
            return None
        rows = self._select(held, parameters, maintenance=not wait)
        return {row.owner: row.expires_at - row.now for row in rows}

    def release(self, grant: Grant) -> bool:
        """Returns False if the row had passed to somebody else."""
        reply = self._run(self._release, (grant.key, grant.owner))
        return bool(reply.matched) or reply.repeated

    def release_unlocked(self, grants: Sequence[Grant]) -> set[str]:
        """Returns the owners that are still in place, because their rows are locked just now."""
        where, parameters = _owned(grants)
        release = self.sql.update(self._released, where, wait=False)
        if self._run(release, parameters, maintenance=True).matched == len(grants):
            return set()
        return {row.owner for row in self._select(where, parameters, maintenance=True)}

    def mark_finishing(self, grants: Sequence[Grant]) -> None:
        where, parameters = _owned(grants)
        self._run(self.sql.update("finishing = 1", where, wait=True), parameters)

    def end_reservation(self, key: str, task_id: str) -> None:
        theirs = "lock_key = %s AND task_id = %s AND owner <> ''"
        self._run(self.sql.update(self._released, theirs, wait=True), (key, escape(task_id)))

    def blockers(self, tag: str) -> Holders:
        """All that keeps a tag's tasks from running: locks, cooldowns and send reservations."""
        kinds = (keys.LOCK, keys.UNIQUE)
        return [row for kind in kinds for row in self.holders(keys.make(tag, kind, ""))]

    def evict(self, rows: Holders) -> bool:
        """By token, so that neither delay nor a repeat can free the next holder too."""
        free = self.sql.update(
            f"{self._released}, held_until = 0", "lock_key = %s AND token = %s", wait=True
        )
        return sum(self._run(free, (row.key, row.token)).matched for row in rows) > 0

    def purge_batch(self, after: str) -> tuple[int, str | None]:
        """Returns how many rows went, and where to go on. A delete by range would deadlock."""
        sql = self.sql
        # A token that is ahead of the clock must stay, or the next one would be lower.
        dead = f"{sql.free_at} < {sql.now} - {PURGE_AFTER} AND token < {sql.now}"
        found = self._run(
            f"SELECT lock_key FROM {sql.table} WHERE lock_key > %s AND {dead} "
            f"ORDER BY lock_key LIMIT {PURGE_BATCH}",
            (after,),
        ).rows
        if not found:
            return 0, None
        row_keys = [key for (key,) in found]
        deleted = self._run(sql.delete(f"lock_key IN ({_marks(len(found))}) AND {dead}"), row_keys)
        return deleted.matched, row_keys[-1] if len(found) == PURGE_BATCH else None

    def _select(
        self, where: str, parameters: Sequence[Any], *, maintenance: bool = False
    ) -> list[Row]:
        sql = self.sql
        lines = self._run(
            f"SELECT {sql.joined(sql.read_only, sql.row)} FROM {sql.table} WHERE {where}",
            parameters,
            maintenance=maintenance,
        ).rows
        if lines and not lines[0][0].startswith(("0", "OFF")):
            # A demoted primary still answers, with rows that have since changed elsewhere.
            self.connections.disconnect()
            raise StoreUnavailable(f"{self.connections.database.place}: the server is read-only")
        return [_parse(line) for (line,) in lines]


def batches(grants: Sequence[Grant]) -> Iterable[Sequence[Grant]]:
    return (grants[start : start + BATCH] for start in range(0, len(grants), BATCH))


def _parse(line: str) -> Row:
    fields: list[Any] = line.split("\t")
    if "\\" in line:
        fields[3:7] = map(unescape, fields[3:7])
    fields[7:] = map(int, fields[7:])
    return Row._make(fields[1:])


def _owned(grants: Sequence[Grant]) -> tuple[str, list[str]]:
    """An owner is unique to one take, so the two lists need no pairing."""
    marks = _marks(len(grants))
    parameters = [grant.key for grant in grants] + [grant.owner for grant in grants]
    return f"lock_key IN ({marks}) AND owner IN ({marks})", parameters


def _marks(count: int) -> str:
    return ", ".join(["%s"] * count)
