"""Opens a tunnel through the head to a worker, and shows the worker its key."""

import json
import socket
import threading
import time
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import urlsplit

from rayfleet.client.functions.keeping import in_background
from rayfleet.client.functions.remote import bootstrap
from rayfleet.client.http import Endpoint, HttpTransport
from rayfleet.client.locate import Address
from rayfleet.client.session import Deadline, Session, Unreachable
from rayfleet.errors import Conflict, FleetError, Unavailable
from rayfleet.protocol.tunnels import TUNNEL_PROTOCOL

FIRST_PATIENCE = 120.0
LATER_PATIENCE = 30 * 60.0  # long enough for the head to find a node lost
_ANSWER_SECONDS = 20
_MOST_HEAD_BYTES = 2**14
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0
_PAUSE_GROWTH = 1.3


class Tunnel(NamedTuple):
    socket: socket.socket
    peer_received: int
    round_trip: float


class Dialer:
    """Reaches one attempt of a worker. Its callbacks are called on a thread of its own."""

    def __init__(self, session: Session, id: str, attempt: int, key: bytes) -> None:
        self._session = session
        self._id = id
        self._greeting = bootstrap.GREETING.format(id, attempt).encode()
        self._key = key
        self._patience = FIRST_PATIENCE
        self._is_over = threading.Event()

    def dial(
        self, received: int, delay: float, on_open: Callable[[Tunnel], None], on_error: Callable[[str], None]
    ) -> None:
        def run() -> None:
            self._is_over.wait(delay)
            try:
                if tunnel := self._keep_trying(received):
                    self._patience = LATER_PATIENCE
                    on_open(tunnel)
            except Exception as error:
                on_error(str(error))

        in_background(f"dial-{self._id}", run)

    def hang_up(self) -> None:
        self._is_over.set()

    def _keep_trying(self, received: int) -> Tunnel | None:
        pause = _FIRST_PAUSE
        give_up = Deadline(self._patience)
        while not self._is_over.wait(pause):
            pause = min(pause * _PAUSE_GROWTH, _LONGEST_PAUSE)
            try:
                return self._open(self._ticket(), received)
            except (Unavailable, Conflict):  # the head is away, or will soon tell that the attempt is over
                give_up = Deadline(self._patience)
            except (OSError, Unreachable) as error:
                if not give_up.left():
                    raise FleetError(str(error)) from None
        return None

    def _ticket(self) -> str:
        path = f"/v1/function-workers/{self._id}/tunnel"
        return str(self._session.json("POST", path, deadline=Deadline(0))["url"])

    def _open(self, url: str, received: int) -> Tunnel:
        connection, request = self._connect(url)
        try:
            connection.settimeout(_ANSWER_SECONDS)
            connection.sendall(request)
            _expect_upgrade(connection)
            # Another program may have the port by now. It must not get the key, or have its bytes unpickled.
            if _read(connection, len(self._greeting)) != self._greeting:
                raise ConnectionError("Another program answers on the worker's port.")
            began = time.monotonic()
            connection.sendall(bootstrap.KNOCK.pack(self._key, received))
            peer_received = _read_count(connection)
            round_trip = time.monotonic() - began
            if peer_received == bootstrap.NEEDS_MODULES:
                connection.sendall(bootstrap.COUNT.pack(len(_modules())) + _modules())
                peer_received = _read_count(connection)
            connection.setblocking(False)
            return Tunnel(connection, peer_received, round_trip)
        except BaseException:
            connection.close()
            raise

    def _connect(self, url: str) -> tuple[socket.socket, bytes]:
        """Connect to the head's file server, and word the request."""
        parts = urlsplit(url)
        if parts.hostname and parts.port:
            advice = "On the local cloud, a container needs `network: host` to use an executor."
            locator = Address(Endpoint(parts.hostname, parts.port, None))
            locator.advice = advice
            way = HttpTransport(locator, for_files=True)
        else:
            assert isinstance(self._session.transport, HttpTransport)
            way = HttpTransport(self._session.transport.locator, for_files=True)
        connection, endpoint = way.open_socket()
        lines = [
            f"GET {endpoint.prefix}{parts.path} HTTP/1.1",
            f"host: {urlsplit(endpoint.url).netloc}",
            "connection: upgrade",
            f"upgrade: {TUNNEL_PROTOCOL}",
        ]
        return connection, "\r\n".join([*lines, "", ""]).encode()


def _expect_upgrade(connection: socket.socket) -> None:
    head = b""
    while not head.endswith(b"\r\n\r\n") and len(head) < _MOST_HEAD_BYTES:
        head += _read(connection, 1)  # no more, as the worker's greeting follows
    status = head.partition(b"\r\n")[0].decode(errors="replace").partition(" ")[2]
    if status.startswith("502"):
        raise ConnectionError("The head cannot reach its port. Let the firewall admit fleet.ports.range.")
    if not status.startswith("101"):
        raise ConnectionError(
            f"The answer was {status[:60]!r}. A proxy before the head must pass upgrades on."
        )


def _read_count(connection: socket.socket) -> int:
    return int(bootstrap.COUNT.unpack(_read(connection, bootstrap.COUNT.size))[0])


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = connection.recv(size - len(data))
        if not more:
            raise ConnectionError(
                "It closed the connection. Check that the image's entry point runs its command."
            )
        data += more
    return data


@cache
def _modules() -> bytes:
    """Give the source of all that a worker needs, by the names under which it imports them."""
    packages = {bootstrap.PACKAGE: "rayfleet.client.functions.remote", "cloudpickle": "cloudpickle"}
    sources = {}
    for name, package in packages.items():
        for file in files(package).iterdir():
            if file.name.endswith(".py") and file.name != "bootstrap.py":
                module = f"{name}.{file.name.removesuffix('.py')}".removesuffix(".__init__")
                sources[module] = file.read_text("utf-8")
    return json.dumps(sources).encode()
