"""The demo's script. It fails if it sees anything but what it says."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from sqlalchemy.exc import SQLAlchemyError

from celery_dblock import DBLockError, LockHeld, get_locker


def until(condition, what, seconds=20):
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        expect(time.monotonic() < give_up_at, f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return value


def expect(truth, complaint):
    if not truth:
        sys.exit(f"FAILED: {complaint}")


def start_worker(name, folder, cleanup, queue=None):
    command = [sys.executable, "-m", "celery", "-A", "scripts.demo_app", "worker", "-c", "2"]
    worker = subprocess.Popen(
        [*command, "-n", f"{name}@demo", "-Q", queue or name, "-l", "INFO"],
        stdout=cleanup.enter_context((folder / f"{name}.log").open("w")),
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    cleanup.callback(kill, worker)
    return worker


def kill(worker):
    """Kills the worker and its pool, and waits for its keeper to finish."""
    if worker.poll() is None:
        helpers = psutil.Process(worker.pid).children()
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
        until(lambda: not any(map(is_running, helpers)), "the worker's helpers to end")


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def drop_table(locker):
    with suppress(SQLAlchemyError):
        database = locker._acquirer.database
        database.table.metadata.drop_all(database.engine)


def show(folder, cleanup):
    from scripts.demo_app import app, settle, ship

    locker = get_locker(app)
    expect(locker.locks() == [], "the demo's table is not empty")
    cleanup.callback(drop_table, locker)
    print(f"Starting two workers that lock in {locker._acquirer.database.place}")
    workers = {name: start_worker(name, folder, cleanup) for name in ("one", "two")}
    for name in workers:
        log = folder / f"{name}.log"
        until(lambda log=log: " ready." in log.read_text(), f"worker {name}")

    print("\n1. settle(42) is sent five times, to both workers.")
    first = settle.apply_async([42], queue="one")
    (lock,) = until(locker.locks, "the first copy to start")
    print(f"   running  {first.id[:8]}  holds {lock.tag!r} in process {lock.pid}")
    for queue in ("two", "one", "two", "one"):
        copy = settle.apply_async([42], queue=queue)
        outcome = copy.get(20, propagate=False, interval=0.05)
        expect(isinstance(outcome, LockHeld), f"a duplicate ended with {outcome!r}")
        print(f"   skipped  {copy.id[:8]}  on worker {queue}: {copy.state}, LockHeld")
    (folder / "go on").touch()
    print(f"   finished {first.id[:8]}  {first.get(20, interval=0.05)}")
    until(lambda: not locker.locks(), "the release")

    print("\n2. Worker one is killed (SIGKILL) in the middle of settle(43).")
    (folder / "go on").unlink()
    doomed = settle.apply_async([43], queue="one")
    (lock,) = until(locker.locks, "the task to start")
    print(f"   running  {doomed.id[:8]}  holds {lock.tag!r} on a lease of 60 s")
    killed_at = time.monotonic()
    kill(workers["one"])
    until(lambda: not locker.locks(), "the lock to come free", seconds=5)
    print(
        f"   killed   {doomed.id[:8]}  its lock was free {time.monotonic() - killed_at:.2f} s later"
    )
    (folder / "go on").touch()
    again = settle.apply_async([43], queue="two")
    print(f"   finished {again.id[:8]}  {again.get(20, interval=0.05)}")

    print("\n3. Five calls of ship() wait for a held tag, and their worker is killed.")
    with locker.hold("warehouse"):
        parcels = []
        for parcel in range(1, 6):
            parcels.append(ship.apply_async([parcel], queue="two"))
            until(lambda: len(locker.waiters()) == len(parcels), "a waiter to be stored")
            print(f"   waiting  {parcels[-1].id[:8]}  parcel {parcel}")
        kill(workers["two"])
        print(f"   killed   worker two; {len(locker.waiters())} waiters are still in the database")
        start_worker("three", folder, cleanup, queue="two")
    for result in parcels:
        print(f"   finished {result.id[:8]}  {result.get(30, interval=0.05)}")
    order = (folder / "shipped").read_text().split()
    expect(order == list("12345"), f"the parcels ran as {order}")
    print("\nEach lock lived exactly as long as its task, and every waiter ran once, in order.")


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory(prefix="dblock-demo-") as name, ExitStack() as cleanup:
        folder = Path(name)
        for part in ("outbox", "messages", "read", "control", "results"):
            (folder / part).mkdir()
        os.environ["DEMO_FOLDER"] = name
        os.environ["DEMO_URL"] = sys.argv[1] if sys.argv[1:] else f"sqlite:///{name}/locks.db"
        os.environ["DEMO_TABLE"] = f"celery_dblock_demo_{os.urandom(4).hex()}"
        try:
            show(folder, cleanup)
        except DBLockError as error:
            sys.exit(f"FAILED: {error}")


if __name__ == "__main__":
    main()
