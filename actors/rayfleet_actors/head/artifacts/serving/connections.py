"""Serves an ASGI application on accepted sockets, on the running event loop, with uvicorn."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from rayfleet_actors.waiting import cancel_all

LOOPBACK = "127.0.0.1"
_IDLE_CONNECTION_KEPT = 120
_FIRST_REQUEST_WITHIN = 30
_BACKLOG = 1024
_PAUSE_AFTER_FAILED_ACCEPT = 0.1
# A client whose machine vanishes sends no FIN. These notice within a minute, and so end its lease.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}


class _PublicProtocol(H11Protocol):
    """HTTP for the port that strangers can reach: h11 limits the size of headers, and this their time."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.loop.call_later(_FIRST_REQUEST_WITHIN, self._drop_if_silent)

    def _drop_if_silent(self) -> None:
        if not self.cycle:
            self.transport.abort()


class Connections:
    """The connections of one application, on one loop.

    It uses uvicorn's protocols without its Server, which takes over signals and polls all the time.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._state = ServerState()
        self._plain = self._protocol(app, "httptools")
        self._public = self._protocol(app, _PublicProtocol)
        self._tasks: set[asyncio.Task[None]] = set()

    def accept_from(self, listener: socket.socket, take: Callable[[socket.socket], Awaitable[None]]) -> None:
        """Give each of a port's connections to `take`, which is to `serve` it or pass it on."""
        self.spawn(self._accept(listener, take))

    async def serve(self, connection: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):  # the client has gone, or failed the handshake
            await loop.connect_accepted_socket(self._public if tls else self._plain, connection, ssl=tls)

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        """Stop accepting, and drop long polls as a crash would: clients take up again where they were."""
        await asyncio.sleep(0)  # for connections that were just accepted
        await cancel_all(self._tasks)
        for connection in list(self._state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        await cancel_all(self._state.tasks)

    async def _accept(
        self, listener: socket.socket, take: Callable[[socket.socket], Awaitable[None]]
    ) -> None:
        async def take_or_close(connection: socket.socket) -> None:
            try:
                await take(connection)
            except BaseException:
                connection.close()
                raise

        while True:
            try:
                connection, _ = listener.accept()
            except BlockingIOError:
                await until_readable(listener)
            except OSError:  # such as for want of descriptors
                await asyncio.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
            else:
                connection.setblocking(False)
                self.spawn(take_or_close(connection))
                await asyncio.sleep(0)

    def _protocol(self, app: ASGIApp, http: type[asyncio.Protocol] | str) -> Callable[[], asyncio.Protocol]:
        config = uvicorn.Config(
            app,
            http=http,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_CONNECTION_KEPT,
        )
        config.load()
        factory: Callable[..., asyncio.Protocol] = config.http_protocol_class
        return partial(factory, config=config, server_state=self._state, app_state={})


def listening(host: str, port: int) -> socket.socket:
    """Make a listening socket, or raise OSError. The connections that it accepts inherit its options."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setblocking(False)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener


async def until_readable(source: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    descriptor = source.fileno()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
