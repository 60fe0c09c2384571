"""The statements on the lock table. Each is one autocommit round trip."""

import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..errors import StoreUnavailable
from . import keys
from .records import (
    FOR_MESSAGE,
    GATE,
    MICROSECONDS,
    Displaces,
    Grant,
    Holders,
    LockRequest,
    Row,
    as_microseconds,
    escape,
    unescape,
)

if TYPE_CHECKING:
    from .connections import Connections

T = TypeVar("T")

BATCH = 2000
PURGE_BATCH = 500
PAGE = 25_000
SPANS_PER_READ = 200  # SQLite allows 1,000 terms in a condition
# A freed row stays this long, so that an upsert which began earlier still finds its token.
PURGE_AFTER = 10 * MICROSECONDS


class Write(NamedTuple):
    """One row of an upsert. With no ttl, it is a release or a marker."""

    key: str
    owner: str = ""
    tag: str = ""
    pid: int = 0
    task_id: str = ""
    task_name: str = ""
    ttl: float = 0
    min_hold: float = 0
    token: int | None = None  # None: the database's clock


class Store:
    def __init__(self, connections: "Connections") -> None:
        self.connections = connections
        self.sql = sql = connections.database.dialect
        self._run = connections.execute
        self._host = escape(socket.gethostname())
        self._upsert = lru_cache(maxsize=256)(self._compose_upsert)
        self._released = f"owner = '', ttl = 0, expires_at = {sql.least}(expires_at, {sql.now})"
        self._cleared = f"{self._released}, held_until = 0"

    # Reading.

    def read(self, row_keys: Sequence[str] = (), prefixes: Sequence[str] = ()) -> list[Row]:
        """These rows, and those whose keys start with these prefixes, taken or not."""
        rows: list[Row] = []
        for spans in list(batches(prefixes, SPANS_PER_READ)) or [[]] * bool(row_keys):
            terms = [f"lock_key IN ({marks(row_keys)})"] if row_keys else []
            terms += ["lock_key BETWEEN %s AND %s"] * len(spans)
            rows += self._select(" OR ".join(terms), [*row_keys, *keys.spans(spans)])
            row_keys = ()
        return rows

    def holders(self, digests: Collection[str]) -> Holders:
        """The locks, shares and cooldowns on these tags."""
        prefixes = [f"{digest}:{kind}:" for digest in digests for kind in (keys.LOCK, keys.SHARE)]
        return [row for row in self.read((), prefixes) if row.taken and row.owner != GATE]

    def blockers(self, tag: str) -> Holders:
        """All that keeps a tag's tasks from running: its holders and its send reservations."""
        digest = keys.digest(tag)
        reservations = self.read((), [f"{digest}:{keys.UNIQUE}:"])
        return self.holders([digest]) + [row for row in reservations if row.taken]

    def page(self, after: str) -> list[Row]:
        """The next taken rows of any tag."""
        taken = f"lock_key > %s AND lock_key < %s AND owner <> %s AND {self.sql.taken}"
        return self._select(f"{taken} ORDER BY lock_key LIMIT {PAGE}", (after, keys.LAST_TAG, GATE))

    def owned_by(self, prefix: str) -> list[Row]:
        held = f"SUBSTR(owner, 1, {len(prefix)}) = %s AND {self.sql.running}"
        return self._select(held, (prefix,), maintenance=True)

    def owners_to_stop(self) -> set[str]:
        is_set = f"lock_key BETWEEN %s AND %s AND {self.sql.taken}"
        rows = self._select(is_set, keys.span(keys.STOP), maintenance=True)
        return {row.key.removeprefix(keys.STOP) for row in rows}

    def now(self) -> int:
        return int(self._run(f"SELECT {self.sql.now}").rows[0][0])

    # Acquiring and keeping.

    def upsert(
        self, writes: list[Write], displaces: Displaces, *, maintenance: bool = False
    ) -> dict[str, int]:
        """The tokens, by key, of the rows known to be won. Keys go in order, against deadlocks."""
        parameters: list[Any] = []
        for write in sorted(writes):
            ttl = write.ttl and max(as_microseconds(write.ttl), 1)
            parameters += (write.key, write.owner, escape(write.tag), self._host, write.pid)
            parameters += (escape(write.task_id), escape(write.task_name), ttl, ttl)
            parameters += (as_microseconds(write.min_hold), write.token)
        upsert = self._upsert(len(writes), displaces)
        reply = self._run(upsert, parameters, maintenance=maintenance, prepare=len(writes) == 1)
        asked = {write.key: write.token for write in writes}
        tokens: dict[str, int] = self.sql.winners(reply.rows, reply.insert_id, asked)
        return tokens

    def mark(self, lifetimes: Mapping[str, float], token: int | None = None) -> None:
        """Set markers, each for so many seconds."""
        writes = [Write(key, min_hold=seconds, token=token) for key, seconds in lifetimes.items()]
        for batch in batches(writes, 200):
            self.upsert(list(batch), "anybody", maintenance=True)

    def transfer(self, tokens: Mapping[str, int], owner: str, to: LockRequest) -> bool:
        """Give these rows to a new owner, with no moment at which they are free."""
        now, rows = self.sql.now, f"lock_key IN ({marks(tokens)}) AND owner = %s"
        changes = (
            f"owner = %s, host = %s, pid = %s, task_id = %s, task_name = %s, ttl = %s, "
            f"finishing = 0, token = token + 1, acquired_at = {now}, expires_at = {now} + %s, "
            f"held_until = {self.sql.greatest}(held_until, {now} + %s)"
        )
        held, ttl = f"{rows} AND {self.sql.running}", as_microseconds(to.ttl)
        values = (to.owner, self._host, to.pid, escape(to.task_id), escape(to.task_name), ttl, ttl)
        reply = self._run(
            self.sql.update(changes, held, wait=True),
            (*values, as_microseconds(to.min_hold), *tokens, owner),
        )
        if reply.matched == len(tokens):
            return True
        # An earlier try, whose reply was lost, may have done it.
        return len(self._select(held, (*tokens, to.owner))) == len(tokens)

    def renew(self, grants: Sequence[Grant], *, wait: bool = False) -> dict[str, int] | None:
        """None if all were renewed; else the microseconds left to each owner that has all its rows.

        Without ``wait``, a row that is locked just now keeps the time that it had.
        """
        where, parameters = _owned(grants)
        held = f"{where} AND {self.sql.running}"
        later = f"expires_at = {self.sql.greatest}(expires_at, {self.sql.now} + ttl)"
        reply = self._run(self.sql.update(later, held, wait=wait), parameters, maintenance=not wait)
        if reply.matched == _count_rows(grants):
            return None
        rows = self._select(held, parameters, maintenance=not wait)
        left = {(row.owner, row.key): row.expires_at - row.now for row in rows}
        least = {g.owner: min(left.get((g.owner, key), 0) for key in g.tokens) for g in grants}
        return {owner: time for owner, time in least.items() if time}

    def mark_finishing(self, grants: Sequence[Grant]) -> None:
        where, parameters = _owned(grants)
        self._run(self.sql.update("finishing = 1", where, wait=True), parameters)

    # Releasing.

    def release(self, grant: Grant) -> bool:
        """Returns False if a row had passed to somebody else."""
        where, parameters = _owned([grant])
        changes = self._cleared if grant.unused else self._released
        release = self.sql.update(changes, where, wait=True)
        reply = self._run(release, parameters, prepare=len(grant.tokens) == 1)
        return reply.matched == len(grant.tokens) or reply.repeated

    def release_unlocked(self, grants: Sequence[Grant]) -> set[str]:
        """Returns the owners that are still in place, because their rows are locked just now."""
        blocked: set[str] = set()
        for unused, changes in ((True, self._cleared), (False, self._released)):
            if alike := [grant for grant in grants if grant.unused == unused]:
                where, parameters = _owned(alike)
                release = self.sql.update(changes, where, wait=False)
                if self._run(release, parameters, maintenance=True).matched < _count_rows(alike):
                    blocked.update(r.owner for r in self._select(where, parameters, True))
        return blocked

    def end_reservations(
        self,
        task_ids: Collection[str],
        key: str | None = None,
        kinds: Collection[str] = (FOR_MESSAGE,),
    ) -> Holders:
        """Free the rows that are reserved for these tasks: under one key, or any."""
        where = f"task_id IN ({marks(task_ids)}) AND lock_key {'=' if key else '<'} %s"
        found = self._select(
            f"{where} AND {self.sql.running}", (*map(escape, task_ids), key or keys.LAST_TAG)
        )
        self.evict(rows := [row for row in found if key or any(k in row.owner for k in kinds)])
        return rows

    def evict(self, rows: Holders) -> bool:
        """By token, so that neither delay nor a repeat can free the next holder too."""
        matched = 0
        for batch in batches(rows, SPANS_PER_READ):
            where = " OR ".join(["(lock_key = %s AND token = %s)"] * len(batch))
            parameters = [value for row in batch for value in (row.key, row.token)]
            free = self.sql.update(self._cleared, f"({where})", wait=True)
            matched += self._run(free, parameters).matched
        return matched > 0

    def open_gates(self, gates: Sequence[Row]) -> Holders:
        """Free the gates of tags that nobody shares any more. Returns the sharers that remain.

        A sharer that joins after the gate was read raises its token, so that gate stays.
        """
        shares = self.read((), [f"{keys.subject(gate.key)}:{keys.SHARE}:" for gate in gates])
        sharers = [row for row in shares if row.running]
        self.evict_lapsed(shares)
        in_use = {keys.subject(row.key) for row in sharers}
        self.evict([gate for gate in gates if keys.subject(gate.key) not in in_use])
        return sharers

    def evict_lapsed(self, rows: Sequence[Row]) -> None:
        """By an upsert, which waits for a stale holder's fence."""
        if lapsed := [Write(row.key) for row in rows if row.ttl and not row.taken]:
            self.upsert(lapsed, "nobody")

    def purge_batch(self, after: str) -> tuple[int, str | None]:
        """Returns how many rows went, and where to go on. A delete by range would deadlock."""
        sql = self.sql
        long_ago = f"{sql.now} - {PURGE_AFTER}"
        # A token that is ahead of the clock must stay, or the next one would be lower.
        dead = f"{sql.free_at} < {long_ago} AND token < {sql.now}"
        old_gate = f"owner = '{GATE}' AND acquired_at < {long_ago}"
        found = self._run(
            f"SELECT lock_key, CASE WHEN {dead} THEN 1 WHEN {old_gate} THEN 2 ELSE 0 END "
            f"FROM {sql.table} WHERE lock_key > %s ORDER BY lock_key LIMIT {PURGE_BATCH}",
            (after,),
        ).rows
        deleted = 0
        if doomed := [key for key, state in found if state == 1]:
            delete = sql.delete(f"lock_key IN ({marks(doomed)}) AND {dead}")
            deleted = self._run(delete, doomed).matched
        if gates := [key for key, state in found if state == 2]:
            self.open_gates([row for row in self.read(gates) if row.owner == GATE])
        return deleted, found[-1][0] if len(found) == PURGE_BATCH else None

    def create_tables(self) -> None:
        database = self.connections.database
        for table in (database.table, database.waiters_table):
            self._run(database.ddl(table), table=table)

    def _compose_upsert(self, count: int, displaces: Displaces) -> str:
        self.connections.greet()
        return self.sql.upsert(count, displaces)

    def _select(
        self, where: str, parameters: Sequence[Any], maintenance: bool = False
    ) -> list[Row]:
        sql = self.sql
        query = f"SELECT {sql.joined(sql.read_only, sql.row)} FROM {sql.table} WHERE {where}"
        lines = self._run(query, parameters, maintenance=maintenance).rows
        if lines and not lines[0][0].startswith(("0", "OFF")):
            # A demoted primary still answers, with rows that have since changed elsewhere.
            self.connections.disconnect()
            raise StoreUnavailable(f"{self.connections.database.place}: the server is read-only")
        return [_parse(line) for (line,) in lines]


def batches(items: Sequence[T], size: int = BATCH) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def marks(values: Collection[object]) -> str:
    return ", ".join(["%s"] * len(values))


def _parse(line: str) -> Row:
    fields: list[Any] = line.split("\t")
    if "\\" in line:
        fields[3:7] = map(unescape, fields[3:7])
    fields[7:] = map(int, fields[7:])
    return Row._make(fields[1:])


def _owned(grants: Sequence[Grant]) -> tuple[str, list[str]]:
    """An owner is unique to one request, so the two lists need no pairing."""
    row_keys = [key for grant in grants for key in grant.tokens]
    owners = [grant.owner for grant in grants]
    return f"lock_key IN ({marks(row_keys)}) AND owner IN ({marks(owners)})", row_keys + owners


def _count_rows(grants: Sequence[Grant]) -> int:
    return sum(len(grant.tokens) for grant in grants)
