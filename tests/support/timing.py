"""For tests that hold the product to a promised time."""

import gc
import os
from contextlib import contextmanager

# A cut-off task is killed a 24th of its ttl before its lease lapses. A busy host needs 0.75 s.
CUT_OFF_TTL = 18


@contextmanager
def undisturbed():
    """Keeps the test run's own pauses out of the time that is measured."""
    os.sync()  # or a commit waits for the disk to write what earlier tests left behind
    gc.disable()  # a full collection of pytest's heap takes 60 ms or more
    try:
        yield
    finally:
        gc.enable()
