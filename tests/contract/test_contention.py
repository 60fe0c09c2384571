import multiprocessing
import time
from itertools import pairwise

import pytest

from celery_dblock import Locker
from tests.support.journal import Journal
from tests.support.rows import fill


def hammer(url, folder, until):
    locker, journal = Locker(url), Journal(folder)
    while time.monotonic() < until:
        if lease := locker.try_acquire("hot"):
            journal.write("start", token=lease.token)
            journal.write("end")
            lease.release()


def purge(url, folder, until):
    locker = Locker(url)
    while time.monotonic() < until:
        fill(url, 200, prefix=time.monotonic())
        Journal(folder).write("purge", deleted=locker.purge())


@pytest.mark.alone
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sixteen_processes_on_one_tag_during_purges(url, tmp_path):
    fill(url, 1)
    fork = multiprocessing.get_context("fork")
    arguments = (url, tmp_path, time.monotonic() + 3)
    processes = [fork.Process(target=work, args=arguments) for work in [hammer] * 16 + [purge]]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    journal = Journal(tmp_path)
    tokens = [event.token for event in journal.events("start")]
    assert [process.exitcode for process in processes] == [0] * 17
    assert len(tokens) > 20
    assert any(event.deleted for event in journal.events("purge"))
    assert journal.most_at_once() == 1
    assert all(earlier < later for earlier, later in pairwise(tokens))
