"""What ``celery -A`` loads in a worker under test."""

import json
import logging
import os

from celery.signals import worker_ready
from kombu.utils.imports import symbol_by_name

plan = json.loads(os.environ["PLAN"])
app = symbol_by_name(plan["builder"])(plan)


@worker_ready.connect
def _announce(**_):
    if not logging.getLogger().isEnabledFor(logging.INFO):  # at which Celery says so itself
        logging.warning("The worker is ready.")
