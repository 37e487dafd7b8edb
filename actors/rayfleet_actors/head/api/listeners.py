"""Serves an ASGI application on the running event loop, with uvicorn."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from rayfleet.errors import Unavailable

LOOPBACK = "127.0.0.1"
_IDLE_CONNECTION_KEPT = 120
_FIRST_REQUEST_WITHIN = 30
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


class Listeners:
    """The ports of one application.

    It uses uvicorn's protocols without its Server, which takes over signals and polls all the time.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._state = ServerState()
        self._sockets: list[tuple[socket.socket, ssl.SSLContext | None]] = []
        self._servers: list[asyncio.Server] = []

    def bind(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        """Take a port, or raise Unavailable. Its connections wait until `serve`."""
        self._sockets.append((_bound(host, port), tls))

    async def serve(self) -> None:
        """Start answering on every port that was bound."""
        loop = asyncio.get_running_loop()
        for listener, tls in self._sockets:
            protocol = self._protocol(public=tls is not None)
            self._servers.append(await loop.create_server(protocol, sock=listener, ssl=tls, backlog=1024))

    def _protocol(self, public: bool) -> Callable[[], asyncio.Protocol]:
        config = uvicorn.Config(
            self._app,
            http=_PublicProtocol if public else "httptools",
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

    async def close(self) -> None:
        """Free the ports, and drop long polls as a crash would: clients take up again where they were."""
        for server in self._servers:
            server.close()
        for listener, _ in self._sockets:  # some may never have been served
            listener.close()
        await asyncio.sleep(0)  # for connections that were just accepted
        for connection in list(self._state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        for task in self._state.tasks:
            task.cancel()
        await asyncio.gather(*self._state.tasks, return_exceptions=True)


def _bound(host: str, port: int) -> socket.socket:
    """Make a listening socket. The connections that it accepts inherit its options."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise Unavailable(
            f"The API cannot listen on {host} port {port}: {error.strerror}. Free it, or choose another."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener
