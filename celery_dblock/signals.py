"""Signals about a task's lock, sent in the process that runs the task. The sender is the task.

A receiver that raises is logged, and changes nothing.
"""

from celery.utils.dispatch import Signal

lock_acquired = Signal(name="lock_acquired", providing_args=["task_id", "tag", "token", "waited"])
lock_refused = Signal(name="lock_refused", providing_args=["task_id", "tag", "holders", "outcome"])
lock_released = Signal(name="lock_released", providing_args=["task_id", "tag", "token", "held"])
lock_lost = Signal(name="lock_lost", providing_args=["task_id", "tag", "token", "held"])
