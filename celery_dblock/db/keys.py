"""Row keys: ``<digest of the tag>:<kind>:<detail>``, so that a tag's rows sort together.

A digest makes the comparison exact under any collation, and keeps the key short.
"""

from hashlib import sha256

LOCK = "lock"  # detail: the slot, from 0 to limit - 1
UNIQUE = "unique"  # detail: the task; the row names its queued or running copy
NEWEST = "newest"  # detail: the task; the row names the copy that coalesced triggers rely on
LINE = "line"  # detail: a waiter's ticket

DIGEST_LENGTH = 32


def digest(text: str) -> str:
    return sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:DIGEST_LENGTH]


def make(tag: str, kind: str, detail: object) -> str:
    return f"{digest(tag)}:{kind}:{detail}"


def kind_of(key: str) -> str:
    return key.split(":")[1]


def family(key: str) -> str:
    """The prefix that all keys of this tag and kind share."""
    return key[: key.rindex(":") + 1]


def span(prefix: str) -> tuple[str, str]:
    """Bounds that enclose every key with this prefix."""
    return prefix, prefix + "~"
