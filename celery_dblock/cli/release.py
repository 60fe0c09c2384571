"""Frees a tag with no overlap: its holders are stopped, and waited for."""

from collections.abc import Callable
from time import monotonic, sleep

from ..db.records import MICROSECONDS, STOP_GRACE, Holders, Row, describe_refusal
from ..db.store import Store
from ..errors import LockHeld
from ..locks.acquirer import Acquirer
from ..values import DEFAULT_TTL

_POLL = 0.05
_HEARD_WITHIN = 3.0  # a holder looks for requests to stop once a second
_ASK_EVERY = 10.0  # a request to stop expires
_ADVICE = (
    "A Locker, a task with on_lost='continue' and a thread that is blocked in a call cannot be "
    "stopped from here. End that process, or use --force to free the tag while it still runs."
)


def still_there(acquirer: Acquirer, rows: Holders) -> Holders:
    """These rows as they are now, without those that are free or have changed hands."""
    tokens = {row.key: row.token for row in rows}
    found = acquirer.manager.call(Store.read, list(tokens))
    return [row for row in found if row.taken and row.token == tokens[row.key]]


def stop_and_free(acquirer: Acquirer, rows: Holders, say: Callable[[str], None]) -> None:
    """Raises ``LockHeld``, with nothing freed, if a holder goes on running."""
    began = ask_at = monotonic()
    first_expiry = {row.key: row.expires_at for row in rows}
    running, has_said = [row for row in rows if row.running and not row.reserved], False
    while running:
        if monotonic() >= ask_at:
            acquirer.stop(running)
            ask_at = monotonic() + _ASK_EVERY
        sleep(_POLL)
        running = [row for row in still_there(acquirer, running) if row.running]
        waited = monotonic() - began
        if deaf := [row for row in running if _goes_on(row, first_expiry[row.key], waited)]:
            raise LockHeld(f"{describe_refusal(deaf)}, which has not stopped. {_ADVICE}")
        if running and waited > _HEARD_WITHIN and not has_said:
            say(f"Waiting for the holder to end, or its lease to lapse. {_ADVICE}")
            has_said = True
    acquirer.manager.call(Store.evict, rows)  # reservations, and cooldowns old or just begun


def _goes_on(row: Row, first_expiry: int, waited: float) -> bool:
    """A row does not say whether its holder can be stopped, so only time tells."""
    grace = row.ttl / MICROSECONDS * STOP_GRACE if row.task_name else 0
    is_renewed = row.expires_at > first_expiry
    lapses_soon = not is_renewed and row.expires_at - row.now <= DEFAULT_TTL * MICROSECONDS
    return waited > _HEARD_WITHIN + 2 * grace and not lapses_soon
