"""A worker's first program: it admits its executor, and runs the modules that this sends.

It travels in the action's fields, which others may read, so it knows only the digest of the key.
Its syntax is that of Python 3.6, so that an old Python can say that it is the wrong one.
"""

import hashlib
import hmac
import importlib.util
import json
import os
import select
import signal
import socket
import struct
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

PACKAGE = "_rayfleet_worker"
GREETING = "rayfleet worker {} {}\n"  # its action and attempt
KNOCK = struct.Struct("<32sq")  # the key, and the bytes that the client has received so far
COUNT = struct.Struct("<q")
NEEDS_MODULES = -1
MOST_STRANGERS = 64
PATIENCE = 30


class Door:
    """The worker's port. Nothing that a stranger sends is looked at, except as a key."""

    def __init__(self, digest: str) -> None:
        self._digest = digest
        self._strangers: dict[socket.socket, bytes] = {}
        self._listener = socket.socket()
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.bind((os.environ.pop("RAYFLEET_PORT_ADDRESS", ""), int(os.environ.pop("PORT"))))
        self._listener.listen(MOST_STRANGERS)
        self._listener.setblocking(False)

    def sockets(self) -> "list[socket.socket]":
        return [*self._strangers, self._listener]

    def attend(self, readable: "list[Any]") -> "tuple[socket.socket, int] | None":
        """Give a connection that has shown the key, with the bytes that its client has received."""
        for stranger in [each for each in self._strangers if each in readable]:
            knock = self._hear(stranger)
            if knock:
                return stranger, KNOCK.unpack(knock)[1]
        if self._listener in readable:
            with suppress(OSError):
                self._greet(self._listener.accept()[0])
        return None

    def _greet(self, stranger: socket.socket) -> None:
        if len(self._strangers) >= MOST_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.close()
        self._strangers[stranger] = b""
        stranger.setblocking(False)
        stranger.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        greeting = GREETING.format(os.environ["RAYFLEET_ACTION_ID"], os.environ["RAYFLEET_ATTEMPT"])
        stranger.send(greeting.encode())

    def _hear(self, stranger: socket.socket) -> "bytes | None":
        knock = self._strangers.pop(stranger)
        with suppress(OSError):
            more = stranger.recv(KNOCK.size - len(knock))
            knock += more
            if more and len(knock) < KNOCK.size:
                self._strangers[stranger] = knock
                return None
            if more and hmac.compare_digest(hashlib.sha256(knock[:32]).hexdigest(), self._digest):
                return knock
        stranger.close()
        return None


class Modules:
    """Imports the modules that the client has sent, before any of the same names."""

    def __init__(self, sources: "dict[str, str]") -> None:
        self.sources = sources

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in self.sources:
            return None
        loader: Any = self
        return importlib.util.spec_from_loader(name, loader, is_package="." not in name)

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        exec(compile(self.sources[name], f"<{name}>", "exec"), vars(module))


def receive_modules(door: Door) -> "tuple[socket.socket, dict[str, str]]":
    while True:
        admitted = door.attend(select.select(door.sockets(), [], [])[0])
        if not admitted:
            continue
        connection = admitted[0]
        with suppress(OSError, ValueError, struct.error), connection.makefile("rb") as stream:
            connection.settimeout(PATIENCE)
            connection.sendall(COUNT.pack(NEEDS_MODULES))
            [size] = COUNT.unpack(stream.read(COUNT.size))
            return connection, json.loads(stream.read(size))
        connection.close()


def main(wanted: str, digest: str) -> None:
    found = "{}.{}".format(*sys.version_info)
    if found != wanted:
        sys.exit(
            f"The worker has Python {found}, and the client has {wanted}. Functions need the same on both. "
            f"Give the executor an image with Python {wanted}, or run the client on {found}."
        )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # it may be process 1
    door = Door(digest)
    connection, sources = receive_modules(door)
    sys.meta_path.insert(0, Modules(sources))
    importlib.import_module(PACKAGE + ".front").Front(door).serve(connection)


if __name__ == "rayfleet_bootstrap":
    arguments = sys.argv[1:]
    del sys.argv[1:]
    main(*arguments)
