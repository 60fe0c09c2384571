"""Messages between a worker's processes and their keeper.

They travel over loopback, which needs no writable directory. A connection must open with the
worker's secret; nothing is unpickled before it has.
"""

import hmac
import pickle
import signal
import socket
import struct
import sys
from typing import Any, NamedTuple

HOST = "127.0.0.1"
# Each tells a holder to check its lease. The second is a spare, for a body that takes the first
# over. Both are ignored by default and unused by Celery; Windows has neither.
STOP_SIGNALS: tuple[int, ...] = () if sys.platform == "win32" else (signal.SIGWINCH, signal.SIGURG)
_LENGTH = struct.Struct("!I")


class Address(NamedTuple):
    port: int
    secret: str
    owner_prefix: str


class Channel:
    def __init__(self, sock: Any, awaited_secret: str = "") -> None:
        self.sock = sock
        self._awaited = awaited_secret.encode()
        self._buffer = bytearray()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def connect(cls, address: Address, timeout: float, socket_type: Any = None) -> "Channel":
        sock = (socket_type or socket.socket)(socket.AF_INET, socket.SOCK_STREAM)
        try:
            sock.settimeout(timeout)
            sock.connect((HOST, address.port))
            sock.sendall(address.secret.encode())
            return cls(sock)
        except BaseException:
            sock.close()
            raise

    @property
    def trusted(self) -> bool:
        return not self._awaited

    def send(self, message: object) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.sock.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self) -> list[Any]:
        """The messages that one read completes. Raises ``OSError`` once the peer is gone."""
        data = self.sock.recv(1 << 16)
        if not data:
            raise ConnectionResetError("the connection was closed")
        buffer = self._buffer
        buffer += data
        if self._awaited:
            if len(buffer) < len(self._awaited):
                return []
            if not hmac.compare_digest(buffer[: len(self._awaited)], self._awaited):
                raise ConnectionRefusedError("wrong secret")
            del buffer[: len(self._awaited)]
            self._awaited = b""
        messages = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages

    def call(self, request: object) -> Any:
        self.send(request)
        while not (replies := self.receive()):
            pass
        return replies[0]
