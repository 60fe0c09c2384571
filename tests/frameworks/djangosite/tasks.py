import os
import time

from celery import shared_task

from celery_dblock import single_instance
from tests.support.journal import Journal


@shared_task
@single_instance(tag="order:{order_id}", unique=True)
def settle(order_id):
    journal = Journal(os.environ["FOLDER"])
    journal.write("start", order_id=order_id)
    while not journal.is_open():
        time.sleep(0.01)
