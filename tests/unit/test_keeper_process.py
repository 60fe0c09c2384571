import pickle
import socket
import struct
from pathlib import Path

import psutil
import pytest
from celery.contrib.testing.worker import start_worker

from celery_dblock import current_lease, get_locker, single_instance
from celery_dblock.keeper.supervisor import Supervisor
from celery_dblock.keeper.wire import Channel
from tests.support.processes import is_alive
from tests.support.waiting import wait_until


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def address(tmp_path, monkeypatch):
    (tmp_path / "email.py").write_text("raise SystemExit('a project file shadowed the library')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    supervisor = Supervisor(f"sqlite:///{tmp_path}/locks.db", "locks", True, {}, on_relay=print)
    yield supervisor.address
    supervisor.stop()


def test_the_keeper_starts_beside_a_file_named_like_a_standard_module(address):
    assert Channel.connect(address, 10).call(("report", ([],), True)) == {}


def test_the_keeper_reads_nothing_from_a_peer_without_the_secret(address, tmp_path):
    body = pickle.dumps(Touch(tmp_path / "touched"))
    with socket.create_connection(("127.0.0.1", address.port), timeout=10) as stranger:
        stranger.sendall(b"0" * 32 + struct.pack("!I", len(body)) + body)
        assert stranger.recv(1) == b""
    assert not (tmp_path / "touched").exists()


def test_a_release_on_a_new_connection_is_not_overtaken_by_the_next_take(address, locker):
    (keeper,) = [c for c in psutil.Process().children() if "celery_dblock.keeper" in c.cmdline()]
    calls = Channel.connect(address, 10)
    (grant,) = calls.call(("acquire", ([locker._request("a", None, 1)],), True))
    keeper.suspend()
    notices = Channel.connect(address, 10)
    notices.send(("release_soon", (grant,), False))
    calls.send(("acquire", ([locker._request("a", None, 1)],), True))
    keeper.resume()
    ((outcome,),) = calls.receive()
    assert max(outcome.tokens.values()) > max(grant.tokens.values())


def test_an_embedded_worker_takes_its_keeper_along(app, task, tmp_path):
    app.conf.update(result_backend="cache+memory://", worker_hijack_root_logger=False)

    @task
    @single_instance("a")
    def job():
        return current_lease().tag

    before = psutil.Process().children()
    # start_worker leaves its level on the root logger, where ERROR would blind later tests.
    with start_worker(app, perform_ping_check=False, loglevel="WARNING"):
        assert job.delay().get(20) == "a"
        (keeper,) = set(psutil.Process().children()) - set(before)
    wait_until(lambda: not is_alive(keeper))
    app.conf.dblock_url = f"sqlite:///{tmp_path}/next.db"
    assert "next.db" in repr(get_locker(app))
