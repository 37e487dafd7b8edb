"""Serves the API on the scheduler's own loop: on loopback, over TLS if asked, and through Ray."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from urllib.parse import unquote

from starlette.types import Message

from rayfleet_actors.head.api.app import build_app
from rayfleet_actors.head.api.listeners import LOOPBACK, Listeners
from rayfleet_actors.head.api.metrics import Metrics
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.services import Services

# A request's bytes, or a lifeline in their place: the end of its one item stands for the caller hanging up.
RequestBody = bytes | list[Awaitable[object]]
Answer = tuple[int, dict[str, str], bytes]  # the status, headers and body


class Api:
    def __init__(self, runtime: Runtime, services: Services, token: str | None) -> None:
        self._runtime = runtime
        self._token = token
        self._app = build_app()
        self._app.state.runtime = runtime
        self._app.state.services = services
        metrics = Metrics(runtime)
        self._app.state.metrics = metrics
        runtime.spawn(metrics.follow_events())
        self._listeners = Listeners(self._app, runtime.files)

    async def listen(self, port: int, node_address: str = LOOPBACK) -> None:
        """Answer on this port of loopback, and where `fleet.listen` says.

        Nodes are sent to the file server at `node_address`, which is the head's own within the cluster.
        """
        self._runtime.files.host = node_address
        public = self._runtime.config.settings.listen
        certificate = self._runtime.certificate
        if public and certificate:
            self._listeners.bind(public.host, public.port, certificate.server_context())
        self._listeners.bind(LOOPBACK, port)
        await self._listeners.serve()

    async def handle(self, method: str, target: str, headers: Mapping[str, str], body: RequestBody) -> Answer:
        """Answer a request that came through Ray, which has checked the cluster's token already."""
        path, _, query = target.partition("?")
        given = {"authorization": f"Bearer {self._token}"}
        given.update((name.lower(), value) for name, value in headers.items())
        scope = {
            "type": "http",
            "through_ray": True,  # so its sender is in the cluster, and can reach the file server's own port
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
        start, *parts = sent
        answer_headers = {name.decode(): value.decode() for name, value in start["headers"]}
        return start["status"], answer_headers, b"".join(part.get("body", b"") for part in parts)

    async def close(self) -> None:
        await self._listeners.close()
