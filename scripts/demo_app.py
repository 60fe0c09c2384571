"""The demo's app. Its broker and results are folders, so it needs no server."""

import os
import time
from pathlib import Path

from celery import Celery
from celery.signals import after_task_publish

from celery_dblock import single_instance

folder = Path(os.environ["DEMO_FOLDER"])
app = Celery("demo", broker="filesystem://", backend=f"file://{folder}/results")
app.conf.update(
    dblock_url=os.environ["DEMO_URL"],
    dblock_table=os.environ["DEMO_TABLE"],
    broker_transport_options={
        "data_folder_in": f"{folder}/messages",
        "data_folder_out": f"{folder}/outbox",
        "processed_folder": f"{folder}/read",
        "control_folder": f"{folder}/control",
        "store_processed": True,
        "polling_interval": 0.05,
    },
    worker_enable_remote_control=False,
)


@after_task_publish.connect
def post(**_):
    """kombu's reader would take a file that is still being written, and lose the message."""
    for message in (folder / "outbox").iterdir():
        message.rename(folder / "messages" / message.name)


@app.task(name="settle", bind=True)
@single_instance(tag="order:{order_id}")
def settle(self, order_id):
    while not (folder / "go on").exists():
        time.sleep(0.05)
    return f"order {order_id} settled by {self.request.hostname}"


@app.task(name="ship", bind=True)
@single_instance(tag="warehouse", on_conflict="queue")
def ship(self, parcel):
    with (folder / "shipped").open("a") as log:
        print(parcel, file=log)
    return f"parcel {parcel} shipped by {self.request.hostname}"
