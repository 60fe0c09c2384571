"""The operator's commands: ``celery -A app dblock`` and ``celery-dblock``."""

from .commands import dblock

__all__ = ["dblock"]
