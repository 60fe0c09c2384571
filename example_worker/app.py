import os

from celery import Celery

MODULES = ("accounts", "exports", "orders", "users")

app = Celery("shop", include=[f"example_worker.{module}" for module in MODULES])
app.conf.broker_url = app.conf.result_backend = os.environ["REDIS_URL"]
app.conf.broker_connection_retry_on_startup = True
app.conf.dblock_url = os.environ["DATABASE_URL"]
app.conf.beat_schedule = {
    "settle overdue orders": {"task": "example_worker.orders.settle_overdue", "schedule": 5},
}
