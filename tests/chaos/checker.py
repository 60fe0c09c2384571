"""Finds violations of the guarantees in a history. Each excuse is stated where it is made."""

import re
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from .app import OPTIONS, SKIPPING, TRIGGERS, TTL, UNIQUE_TTL
from .history import CUTS_BROKER, CUTS_DATABASE, KILLS, attempt

# A child that is stopped in its handlers keeps its lock, and an outage delays a release.
LEAKED_AFTER = 10 * TTL
_LONGEST_IN_BROKER = 60  # the load is paced to keep the queue far shorter
_COMMIT = 3  # from a run's end to the commit of its release, on a busy machine
_LONG_RUN = 10


class Section(NamedTuple):
    tag: str
    token: int
    limit: int
    shared: bool
    start: float
    end: float
    event: object

    def __repr__(self):
        times = f"{self.start:.3f} to {self.end:.3f}"
        return f"{_name(self.event)} on {self.event.worker}, token {self.token}, {times}"


def check(history, counters=()):
    """``counters``: each tag, its value, and the number of increments committed."""
    for sections in _sections_by_tag(history).values():
        yield from _overlaps(sections)
        yield from _tokens(sections)
        if sections[0].event.task == "ordered":
            yield from _order(history, sections)
        if sections[0].event.task == "chain":
            yield from _chains(history, sections)
    for tag, value, increments in counters:
        if value != increments:
            yield f"lost update: {tag} is {value} after {increments} fenced increments"
    yield from _leaks(history)
    yield from _crashes(history)
    yield from _repeats(history)
    yield from losses(history)


def _name(event):
    return f"{event.task}[{event.id}] (send {event.n}, retry {event.retries})"


def _crashes(history):
    for crash in history.all("crash"):
        error = crash.report.partition("\n")[0]
        if error and not re.search(r'celery_dblock/(?!\.venv|tests)[\w/]+\.py"', crash.report):
            # Excuse: Celery gives up on some broken connections, with none of our code involved.
            history.excuse(f"Celery ended a worker with {error}")
        else:
            yield f"crashed worker: see {crash.log}. {error}"


# Exclusion.


def _sections_by_tag(history):
    by_tag = defaultdict(list)
    for start in history.all("start"):
        end = history.last_work[start.run]
        # Excuse: only the fence is promised for a holder from the time that its whole host froze.
        freezes = history.faults({"freeze"}, start.entered, end, start.worker)
        end = min([end, *(freeze.since for freeze in freezes)])
        if end >= start.at:
            for lock in start.locks:
                by_tag[lock[0]].append(Section(*lock, start.at, end, start))
    return by_tag


def _overlaps(sections):
    running = []
    for section in sections:
        running = [other for other in running if other.end > section.start] + [section]
        plain = sum(not each.shared for each in running)
        if plain > section.limit:
            yield f"{'passed limit' if section.limit > 1 else 'overlap'}: {section.tag} {running}"
        elif 0 < plain < len(running):
            yield f"sharer beside a plain holder: {section.tag} {running}"


def _tokens(sections):
    for earlier, later in pairwise(s for s in sections if s.limit == 1 and not s.shared):
        min_hold = OPTIONS[earlier.event.task].get("min_hold", 0)
        if later.token <= earlier.token:
            yield f"falling token: {earlier} then {later}"
        elif later.token - earlier.token < min_hold * 1e6 and later.event.id != earlier.event.id:
            yield f"short cooldown: {earlier} then {later}"


def _leaks(history):
    ended_at = {
        (tag, token): history.last_work[start.run]
        for start in history.all("start")
        for tag, token, *_ in start.locks
    }
    for event in history.all("locks"):
        for tag, token in event.held:
            last_alive = ended_at.setdefault((tag, token), event.at)
            if event.final or event.at - last_alive > LEAKED_AFTER:
                yield f"leaked lock: {tag} with token {token}"


# Order.


def _order(history, sections):
    newest = None
    for section in sections:
        start = section.event
        # A send that raised has no place in the order, and a repeat is another rule's to judge.
        if not (sends := history.of("sent", start)) or _finish_before(history, start):
            continue
        if not newest or start.n >= newest.event.n:
            newest = section
        elif start.retries and any(_was_cut_off(history, sent, sent.before) for sent in sends):
            # Excuse: a retry that cannot reach the database in time goes out of order, since
            # Celery would otherwise drop it.
            history.excuse("retry sent without the database")
        else:
            yield f"broken order: {newest} then {section}"


def _chains(history, sections):
    for earlier, rival in pairwise(sections):
        first = earlier.event
        link = next((e for e in history.all("sent") if getattr(e, "run", None) == first.run), None)
        if not link or rival.event.n == first.n or len(history.of("publishing", link)) > 1:
            continue
        workers = {first.worker, *(event.worker for event in history.of("received", link))}
        if rival.start - earlier.end > UNIQUE_TTL - _COMMIT:
            # Excuse: the tag is kept only so long for a link that the broker has not delivered.
            history.excuse("chain's link came too late")
        elif any(history.faults(KILLS | CUTS_DATABASE, first.at, rival.start, w) for w in workers):
            # Excuse: a death frees the tag at once, and so does a lease that cannot be passed on.
            history.excuse("chain's holder died or was cut off")
        else:
            yield f"broken chain: {earlier} then {rival}"


def _was_cut_off(history, event, since):
    return history.faults(KILLS | CUTS_DATABASE, since - _COMMIT, event.at + _COMMIT, event.worker)


# Running twice.


def _finish_before(history, event):
    retried = [end for end in history.of("ended", event) if end.state == "RETRY"]
    finishes = [*history.of("succeeded", event), *retried]
    return next((end for end in finishes if end.at < event.at and end.n == event.n), None)


def _repeats(history):
    for again in history.all("begun"):
        finish = _finish_before(history, again)
        if finish and not _may_repeat(history, finish):
            yield (
                f"ran again: {_name(again)} finished on {finish.worker} at {finish.at:.3f}, "
                f"and began on {again.worker} at {again.at:.3f}"
            )


def _may_repeat(history, finish):
    # Excuse: there were two messages. A predecessor that died sent its successor again, or kombu
    # published again since the connection broke before the broker's answer.
    broke = (history.faults(CUTS_BROKER, e.before, e.at) for e in history.of("sent", finish))
    if len(history.of("publishing", finish)) > 1 or any(broke):
        return history.excuse("published twice")
    if history.configuration.has_backend and finish.kind == "succeeded":
        return False
    begun = next(event for event in history.of("begun", finish) if event.run == finish.run)
    # Excuse: with no stored result, nothing records a short run that came straight from the broker.
    if not begun.was_waiter and finish.at - begun.at < _LONG_RUN:
        return history.excuse("short run with no stored result was redelivered")
    # Excuse: with no stored result, the release is the only record, and it was never committed.
    if _was_cut_off(history, finish, begun.at):
        return history.excuse("finish with no stored result could not be recorded")
    return False


# Never running.


def losses(history):
    turns = _turns(history)
    had_turn = {attempt(event) for event in turns}
    latest, newest = defaultdict(float), defaultdict(int)
    for event in turns:
        tag = event.task, event.number
        latest[tag], newest[tag] = max(latest[tag], event.at), max(newest[tag], event.n)
    dropped = set()
    for sent in history.all("sent"):
        tag = sent.task, sent.number
        if sent.task in TRIGGERS:
            kind, is_served = "trigger with no run after it", newest[tag] >= sent.n
        elif getattr(sent, "absorbed", False):
            kind = "trigger with no run after it"
            is_served = attempt(sent) in had_turn or latest[tag] > sent.before
        else:
            kind = "lost waiter" if history.was_stored(sent) else "lost task"
            is_served = attempt(sent) in had_turn
        if not is_served and not _may_be_lost(history, sent, dropped):
            yield f"{kind}: {_name(sent)} for {sent.number}, sent at {sent.at:.3f}"


def _turns(history):
    """The events by which messages got all that they were owed."""
    begun = {event.run for event in history.all("begun")}
    turns = [
        end
        for end in history.all("ended")
        if (end.run in begun and end.state in ("SUCCESS", "FAILURE", "RETRY", "REJECTED"))
        or (end.task in SKIPPING and end.outcome in ("Skipped", "Ignore"))
    ]
    if not history.configuration.acks_late:
        # Excuse: Celery does not deliver an early-acknowledged task again if it is killed in its
        # body, so to begin is enough. That does not hold for one that an older trigger replaced.
        stopped = {end.run for end in history.all("ended") if end.state == "IGNORED"}
        turns += [event for event in history.all("begun") if event.run not in stopped]
    return turns


def _may_be_lost(history, sent, dropped):
    """``dropped`` collects the connections that have lost their one message."""
    configuration, received = history.configuration, history.of("received", sent)
    # Excuse: the run itself revoked it, or gave it a time limit that it was to exceed.
    if getattr(sent, "doomed", False):
        return True
    if history.was_stored(sent):
        return False
    # Excuse: Celery acknowledges early as a task enters the pool, and only one that may wait has
    # that put off until its body starts.
    if sent.task in SKIPPING and not configuration.acks_late and received:
        last = received[-1]
        if history.faults(KILLS, last.at, last.at + _LONGEST_IN_BROKER, last.worker):
            return history.excuse("acknowledged early, then killed")
    if configuration.broker != "redis":
        return False
    span = sent.before, max(event.at for event in (sent, *received)) + _LONGEST_IN_BROKER
    # Excuse: it was never stored as a waiter, and Redis restarted empty.
    if history.faults({"kill_broker"}, *span):
        return history.excuse("in a Redis that restarted empty")
    # Excuse: kombu pops a message from Redis before it records it as unacknowledged, so each
    # connection that breaks can lose one. A requeued message is popped anew.
    is_requeued = any(end.outcome == "Deferred" for end in history.of("ended", sent))
    if not received or is_requeued:
        for fault in history.faults(KILLS | CUTS_BROKER, *span):
            for worker in fault.reaches:
                if (fault.since, worker) not in dropped:
                    dropped.add((fault.since, worker))
                    return history.excuse("popped from Redis as the connection broke")
    return False
