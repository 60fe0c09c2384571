import multiprocessing
import time
from itertools import pairwise

import pytest

from celery_dblock import Locker
from tests.support.journal import Journal
from tests.support.rows import fill
from tests.support.waiting import stays_true, wait_until


def hammer(url, folder):
    locker, journal = Locker(url), Journal(folder)
    while not journal.is_open():
        if lease := locker.try_acquire("hot"):
            journal.write("start", token=lease.token)
            journal.write("end")
            lease.release()


def purge(url, folder):
    locker, journal = Locker(url), Journal(folder)
    while not journal.is_open():
        fill(url, 200, prefix=time.monotonic())
        journal.write("purge", deleted=locker.purge())


@pytest.mark.alone
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sixteen_processes_on_one_tag_during_purges(url, tmp_path):
    fill(url, 1)
    fork, journal = multiprocessing.get_context("fork"), Journal(tmp_path)
    processes = [
        fork.Process(target=work, args=(url, tmp_path)) for work in [hammer] * 16 + [purge]
    ]
    for process in processes:
        process.start()
    try:
        assert stays_true(lambda: all(process.is_alive() for process in processes), 3)
        journal.wait("start", 21, timeout=60)
        wait_until(lambda: any(event.deleted for event in journal.events("purge")), 60)
    finally:
        journal.open_gate()
        for process in processes:
            process.join()
    tokens = [event.token for event in journal.events("start")]
    assert [process.exitcode for process in processes] == [0] * 17
    assert journal.most_at_once() == 1
    assert all(earlier < later for earlier, later in pairwise(tokens))
