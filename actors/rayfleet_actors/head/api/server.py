"""Serves the API on the scheduler's own loop: on loopback, over TLS if asked, and through Ray."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

import uvicorn
from starlette.types import Message
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from rayfleet.errors import Unavailable
from rayfleet_actors.head.access.tls import certificate
from rayfleet_actors.head.access.tokens import Tokens
from rayfleet_actors.head.api.app import build_app
from rayfleet_actors.head.api.guard import Guard
from rayfleet_actors.head.api.metrics import Metrics
from rayfleet_actors.head.runtime import Runtime

_IDLE_CONNECTION_KEPT = 120
_FIRST_REQUEST_WITHIN = 30
# A holder whose machine vanishes sends no FIN. These notice within a minute, and so end its lease.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}


class _PublicProtocol(H11Protocol):
    """For the port that strangers can reach: h11 limits the size of headers, and this their time."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.loop.call_later(_FIRST_REQUEST_WITHIN, self._drop_if_silent)

    def _drop_if_silent(self) -> None:
        if not self.cycle:
            self.transport.abort()


class Api:
    def __init__(self, runtime: Runtime, token: str | None) -> None:
        self._app = build_app()
        self._app.add_middleware(Guard, runtime=runtime)
        self._app.state.metrics = metrics = Metrics(runtime)
        runtime.spawn(metrics.follow_events())
        self._token = token
        self._state = ServerState()
        self._servers: list[asyncio.Server] = []

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        """uvicorn's protocol without its Server, which takes over signals and polls all the time."""
        config = uvicorn.Config(
            self._app,
            http=_PublicProtocol if tls else "httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_CONNECTION_KEPT,
        )
        config.load()
        factory: Callable[..., asyncio.Protocol] = config.http_protocol_class
        protocol = partial(factory, config=config, server_state=self._state, app_state={})
        loop = asyncio.get_running_loop()
        self._servers.append(
            await loop.create_server(protocol, sock=_bound(host, port), ssl=tls, backlog=1024)
        )

    async def handle(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | list[Awaitable[object]]
    ) -> tuple[int, dict[str, str], bytes]:
        """A request that came through Ray, which has checked the cluster's token already.

        In place of a body it may have a lifeline, whose end stands for the caller hanging up.
        """
        path, _, query = target.partition("?")
        given = {"authorization": f"Bearer {self._token}"} | {key.lower(): headers[key] for key in headers}
        scope = {
            "type": "http",
            "method": method,
            "path": unquote(path),
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in given.items()],
        }
        unread: list[Message] = [{"type": "http.request", "body": body if isinstance(body, bytes) else b""}]
        sent: list[Message] = []

        async def receive() -> Message:
            if unread:
                return unread.pop()
            with suppress(Exception):
                await (asyncio.Future() if isinstance(body, bytes) else body[0])
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            sent.append(message)

        await self._app(scope, receive, send)
        answer = {name.decode(): value.decode() for name, value in sent[0]["headers"]}
        return sent[0]["status"], answer, b"".join(message.get("body", b"") for message in sent[1:])

    async def close(self) -> None:
        """Drops long polls as a crash would: clients take up again where they were."""
        for server in self._servers:
            server.close()
        await asyncio.sleep(0)  # for connections that were just accepted
        for connection in list(self._state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        for task in self._state.tasks:
            task.cancel()
        await asyncio.gather(*self._state.tasks, return_exceptions=True)


async def serve(runtime: Runtime, port: int, token: str | None) -> Api:
    listen = runtime.config.settings.listen
    cert = certificate(listen, runtime.state) if listen else None
    runtime.tokens = Tokens(runtime.scheduler.store, token, cert.fingerprint if cert else None)
    api = Api(runtime, token)
    try:
        if listen and cert:
            await api.listen(listen.host, listen.port, cert.server_context())
        await api.listen("127.0.0.1", port)
    except BaseException:
        await api.close()
        raise
    runtime.spawn(runtime.blobs.move_to_storage())
    return api


def _bound(host: str, port: int) -> socket.socket:
    """Accepted connections inherit these options."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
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
