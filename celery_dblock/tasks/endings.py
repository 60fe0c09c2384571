"""How a delivery ends without running its body."""

import sys
from functools import cache
from typing import Any

from celery.app import trace
from celery.exceptions import Ignore


class TurnedAway(Ignore):
    """Celery leaves the task's state alone, and ``autoretry_for`` lets it pass."""


class Skipped(TurnedAway):
    """No other delivery will follow."""


@cache
def omit_their_tracebacks() -> None:
    """Celery formats, copies and pickles one that nobody reads: half the cost of a skip."""
    tracer: Any = trace
    exception_info = tracer.ExceptionInfo

    def describe(exc_info: Any = None, internal: bool = False) -> Any:
        ending = sys.exc_info()[1]
        if exc_info or not isinstance(ending, TurnedAway):
            return exception_info(exc_info, internal)
        info = object.__new__(exception_info)
        info.type, info.exception, info.traceback = type(ending), ending, ""
        return info

    tracer.ExceptionInfo = describe
