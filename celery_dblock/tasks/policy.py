"""What becomes of a call that cannot have its lock now."""

from typing import Literal

from .options import Options

# A broadcast cannot be stored or requeued, since every worker would get it again. An errback is
# called in place, by Celery, in the process of the task that failed.
Caller = Literal["worker", "broadcast", "eager", "errback", "direct"]
Action = Literal["store", "block", "skip", "raise"]


def on_conflict(options: Options, caller: Caller, follows_holder: bool) -> Action:
    """``follows_holder``: the holder is its predecessor, or another delivery of its message."""
    if follows_holder or (options.runs_later and caller != "direct"):
        return "store" if caller == "worker" else "block"
    return on_refusal(options, caller)


def on_refusal(options: Options, caller: Caller) -> Action:
    """For a call that does not wait, or has waited as long as it may."""
    return "skip" if options.on_conflict == "skip" and caller != "direct" else "raise"
