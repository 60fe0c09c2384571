"""Finds violations of the guarantees in a history."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from .app import LOCKS, TTL

# A child that is stopped in its handlers keeps its lock, and an outage delays a release.
LEAKED_AFTER = 5 * TTL


@dataclass
class Section:
    """From a body's start to its last sign of work."""

    tag: str
    token: int
    id: str
    worker: str
    start: float
    end: float


def sections(events):
    found = {}
    for event in events:
        if event.kind == "start":
            section = Section(event.tag, event.token, event.id, event.worker, event.at, event.at)
            found[event.tag, event.token, event.worker] = section
        elif event.kind == "work":
            found[event.tag, event.token, event.worker].end = event.at
    return sorted(found.values(), key=lambda section: section.start)


def check(events, counters, states, clock_offset):
    """``counters``: tag, value, increments committed. ``clock_offset``: wall minus monotonic."""
    ran = sections(events)
    freezes = [event for event in events if event.kind == "freeze"]
    by_tag = defaultdict(list)
    for section in ran:
        if awake := _before_any_freeze(section, freezes, clock_offset):
            by_tag[section.tag].append(awake)
    for tag, history in by_tag.items():
        options = LOCKS[tag.partition(":")[0]]
        yield from _overlaps(history, options.get("limit", 1))
        if "limit" not in options:
            yield from _misordered(history, options.get("min_hold", 0))
    for tag, value, increments in counters:
        if value != increments:
            yield f"lost update: {tag} is {value} after {increments} fenced increments"
    yield from _leaks(events, ran)
    yield from _vanished(events, ran, states)


def _before_any_freeze(section, freezes, clock_offset):
    """Only the fence is promised for a holder whose whole host froze."""
    acquired_at = section.token / 1e6 - clock_offset
    for freeze in freezes:
        # The event is written as the freeze ends.
        if (
            freeze.worker == section.worker
            and acquired_at < freeze.at
            and freeze.since < section.end
        ):
            if freeze.since < section.start:
                return None
            return Section(**{**vars(section), "end": freeze.since})
    return section


def _overlaps(history, limit):
    running = []
    for section in history:
        running = [other for other in running if other.end > section.start] + [section]
        if len(running) > limit:
            yield f"overlap: {running}"


def _misordered(history, min_hold):
    for earlier, later in pairwise(history):
        if later.token <= earlier.token:
            yield f"falling token: {earlier} then {later}"
        elif later.token - earlier.token < min_hold * 1e6 and later.id != earlier.id:
            yield f"short cooldown: {earlier} then {later}"


def _leaks(events, ran):
    ended_at = {(section.tag, section.token): section.end for section in ran}
    for event in events:
        if event.kind == "locks":
            for tag, token in event.held:
                last_alive = ended_at.setdefault((tag, token), event.at)
                if event.final or event.at - last_alive > LEAKED_AFTER:
                    yield f"leaked lock: {tag} with token {token}"


def _vanished(events, ran, states):
    started = {section.id for section in ran}
    last_start = {section.tag: section.start for section in ran}
    for sent in (event for event in events if event.kind == "sent"):
        policy, state = LOCKS[sent.task].get("on_conflict"), states[sent.id]
        if state not in ("SUCCESS", "FAILURE", "REVOKED"):
            yield f"vanished task: {sent.task}[{sent.id}] is {state}"
        elif policy == "queue" and sent.id not in started and not sent.limited:
            yield f"vanished task: {sent.task}[{sent.id}] was queued but never ran"
        elif policy == "coalesce" and last_start.get(sent.tag, 0) < sent.before:
            yield f"vanished trigger: no run of {sent.tag} followed {sent.id}"
