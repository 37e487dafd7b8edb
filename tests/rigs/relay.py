"""A relay to a port of loopback, whose connections can break or go silent as a network's do."""

import socket
import threading
from contextlib import suppress


class Relay:
    """With `cut_after`, each connection ends once it has carried that many bytes in one direction."""

    def __init__(self, port, cut_after=None):
        self.cuts = 0
        self._port = port
        self._cut_after = cut_after or float("inf")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._first_bytes = {}  # that each client has sent
        self._silenced = set()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _shut(self._listener, *self._sockets)
        for each in (self._listener, *self._sockets):
            each.close()

    def silence(self, start):
        """From now on, drop the bytes of the open connections whose first request starts so."""
        self._silenced |= {client for client, first in self._first_bytes.items() if first.startswith(start)}

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [client, server]
                for source, sink in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(source, sink, client), daemon=True).start()

    def _carry(self, source, sink, client):
        left = self._cut_after
        with suppress(OSError):
            while left and (data := source.recv(min(2**16, left))):
                self._first_bytes.setdefault(client, data)
                left -= len(data)
                if client not in self._silenced:
                    sink.sendall(data)
        self.cuts += not left
        if client not in self._silenced:
            _shut(source, sink)


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
