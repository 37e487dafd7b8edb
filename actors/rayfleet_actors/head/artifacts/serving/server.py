"""Runs the file server on a thread and a loop of its own, so that bytes never hold up the scheduler."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Callable
from pathlib import Path

import uvloop

from rayfleet.errors import Unavailable
from rayfleet.storage.objects import Objects
from rayfleet_actors.admission.sockets import listening
from rayfleet_actors.head.artifacts.serving.app import FilesApp
from rayfleet_actors.head.artifacts.serving.connections import LOOPBACK, Connections
from rayfleet_actors.head.artifacts.serving.signing import Method, Signer
from rayfleet_actors.head.artifacts.serving.tunnels import Tickets


class FileServer:
    """Serves the objects named `objects/SHA256`, and tunnels. Its thread and its port exist once used.

    Uploads wait in `drafts` until they are whole. `check_room` is asked first, and may raise NoRoom.
    """

    def __init__(
        self, objects: Objects, drafts: Path, check_room: Callable[[int], None] = lambda size: None
    ) -> None:
        self.host = LOOPBACK  # the address at which nodes reach the head
        self._signer = Signer()
        self.app = FilesApp(objects, drafts, check_room, self._signer)
        self.tickets = Tickets()
        self._lock = threading.Lock()
        self._running: _Running | None = None
        self._origin: str | None = None
        self._is_closed = False

    def url(self, method: Method, digest: str, size: int | None = None, *, absolute: bool) -> str:
        """Make a URL, with the size for a PUT. One that is not absolute is for the API's own address."""
        target = self._signer.target(method, digest, size or 0)
        return self._own_origin() + target if absolute else target

    def tunnel_url(self, host: str, port: int, user: str | None, *, absolute: bool) -> str:
        """Make a URL that opens one tunnel to that port."""
        target = self.tickets.issue(host, port, user)
        return self._own_origin() + target if absolute else target

    def adopt(self, connection: socket.socket, address: str, tls: ssl.SSLContext | None) -> None:
        """Take over a connection that the API's port accepted, and from which nothing has been read."""
        with self._lock:
            self._started().serve(connection, address, tls)

    def close(self) -> None:
        """Drop every connection, and wait for the thread to end."""
        with self._lock:
            self._is_closed = True
            running = self._running
            self._running = None
        if running:
            running.stop()
        self.app.close()

    def _own_origin(self) -> str:
        with self._lock:
            running = self._started()
            if self._origin is None:
                try:
                    listener = listening(self.host, 0)
                except OSError as error:
                    raise Unavailable(
                        f"The file server cannot listen on {self.host}: {error.strerror}."
                    ) from None
                running.listen(listener)
                host = f"[{self.host}]" if ":" in self.host else self.host
                self._origin = f"http://{host}:{listener.getsockname()[1]}"
            return self._origin

    def _started(self) -> "_Running":
        if self._is_closed:
            raise Unavailable("The scheduler is stopping.")
        if self._running is None:
            self._running = _Running(Connections(self.app, tickets=self.tickets))
        return self._running


class _Running:
    """The thread. Its methods are called from other threads."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._listeners: list[socket.socket] = []
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="file server", daemon=True)
        self._thread.start()

    def listen(self, listener: socket.socket) -> None:
        self._listeners.append(listener)
        self._loop.call_soon_threadsafe(self._connections.door.accept_from, listener)

    def serve(self, connection: socket.socket, address: str, tls: ssl.SSLContext | None) -> None:
        self._loop.call_soon_threadsafe(self._connections.door.take, connection, address, tls)

    def stop(self) -> None:
        asyncio.run_coroutine_threadsafe(self._connections.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for listener in self._listeners:
            listener.close()
