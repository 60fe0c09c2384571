import pickle
import socket
import struct
from pathlib import Path

from celery_dblock.keeper.supervisor import Supervisor
from celery_dblock.keeper.wire import Channel


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_the_keeper_reads_nothing_from_a_peer_without_the_secret(tmp_path):
    supervisor = Supervisor(f"sqlite:///{tmp_path}/locks.db", "locks", True, {}, on_relay=print)
    body = pickle.dumps(Touch(tmp_path / "touched"))
    with socket.create_connection(("127.0.0.1", supervisor.address.port), timeout=10) as stranger:
        stranger.sendall(b"0" * 32 + struct.pack("!I", len(body)) + body)
        assert stranger.recv(1) == b""
    assert not (tmp_path / "touched").exists()
    assert Channel.connect(supervisor.address, 10).call(("report", ([],), True)) == {}
    supervisor._stop()
