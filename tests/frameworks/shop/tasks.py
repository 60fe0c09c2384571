import os
import time

from celery import shared_task
from django.contrib.auth.models import Group
from django.db import connection, transaction

from celery_dblock import current_lease, single_instance
from tests.support.journal import Journal


@shared_task(name="shop.charge")
@single_instance(tag="account:{account}", on_conflict="queue")
def charge(account, card):
    journal = Journal(os.environ["FOLDER"])
    journal.write("start", account=account, card=card)
    while not journal.is_open():
        time.sleep(0.01)


@shared_task(name="shop.record")
@single_instance(tag="ledger")
def record(name):
    with transaction.atomic():
        Group.objects.create(name=name)
        current_lease().fence(connection)
    return Group.objects.count()
