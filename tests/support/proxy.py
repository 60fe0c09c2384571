"""A loopback TCP proxy that can misbehave as a network does."""

import socket
import threading
import time
from collections import deque
from contextlib import suppress

from sqlalchemy import make_url


class Proxy:
    def __init__(self, url, delay=0):
        """``delay`` is added to each round trip."""
        url = make_url(url)
        self.target_port = url.port
        self.dropping = False
        self.requests = 0
        self.replies_lost = 0
        self.last_replies = deque(maxlen=8)
        self._delay = delay
        self._lose_reply_to = None
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        url = url.set(port=self._listener.getsockname()[1])
        if url.get_backend_name() == "mysql":  # so that statements can be recognised
            is_c = url.get_driver_name() == "mysqldb"
            url = url.update_query_string("ssl_mode=DISABLED" if is_c else "ssl_disabled=true")
        self.url = url.render_as_string(hide_password=False)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.reset_connections()

    def lose_reply_to(self, fragment, reset=True):
        """The next statement with this in it takes effect, but its sender never hears."""
        self._lose_reply_to = fragment, reset

    def reset_connections(self):
        for sock in list(self._sockets):
            _close(sock)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self.target_port))
                except OSError:
                    client.close()
                    continue
                link = {}
                for sock in (client, server):  # before another thread can close either
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.update((client, server))
                for ends in ((client, server, link, True), (server, client, link, False)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, link, is_request):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if is_request:
                    self.requests += 1
                    if (wanted := self._lose_reply_to) and wanted[0] in data:
                        link["reset"], self._lose_reply_to = wanted[1], None
                    if self._delay:
                        time.sleep(self._delay)
                elif "reset" in link:
                    self.replies_lost += 1
                    if link.pop("reset"):
                        break
                    link["dead"] = True
                # Once bytes are missing, the stream is of no more use.
                if self.dropping or link.get("dead"):
                    link["dead"] = True
                else:
                    sink.sendall(data)
                    if not is_request:
                        self.last_replies.append(data)
        self._sockets.discard(source)
        _close(source)
        if is_request or not link.get("dead"):
            _close(sink)


def _close(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()
