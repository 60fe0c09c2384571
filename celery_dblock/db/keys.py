"""Row keys: ``<digest of the tag>:<kind>:<detail>``, so that a tag's rows sort together.

A digest makes the comparison exact under any collation, and keeps the key short. Rows that
belong to no tag have ``x`` for a digest, which sorts them after all the rest.
"""

from collections.abc import Iterable
from hashlib import sha256

LOCK = "lock"  # detail: the slot, from 0 to limit - 1
SHARE = "share"  # detail: the holder's first owner
UNIQUE = "unique"  # detail: the task; the row names its queued or running copy

CLAIM = "x:claim:"  # + attempt: a worker has fetched this waiter
# Markers have no owner. Each is set until its ``held_until``.
ALIAS = "x:alias:"  # + two names of one broker
DONE = "x:done:"  # + attempt: it must not run again
NEWEST = "x:newest:"  # + task, tags and sender: the token is when its newest run was sent
ROUTE = "x:route:"  # + route: a live worker can run these waiters
STOP = "x:stop:"  # + owner: its task is to be stopped

DIGEST_LENGTH = 32
LAST_TAG = "g"  # above every digest


def digest(*parts: object) -> str:
    text = "\0".join(map(str, parts))
    return sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:DIGEST_LENGTH]


def make(tag: str, kind: str, detail: object) -> str:
    return f"{digest(tag)}:{kind}:{detail}"


def kind_of(key: str) -> str:
    return key.split(":")[1]


def subject(key: str) -> str:
    """The tag's digest, or the whole key of a row that has no tag."""
    return key if key > LAST_TAG else key[:DIGEST_LENGTH]


def span(prefix: str) -> tuple[str, str]:
    """Bounds that enclose every key with this prefix."""
    return prefix, prefix + "~"


def spans(prefixes: Iterable[str]) -> list[str]:
    return [bound for prefix in prefixes for bound in span(prefix)]
