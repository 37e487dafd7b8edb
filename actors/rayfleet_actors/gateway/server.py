"""The gateway itself: its listeners, its clients' connections, and the routes that it was last given."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import httptools

from rayfleet.errors import Unavailable
from rayfleet_actors.admission import failed_logins
from rayfleet_actors.admission.door import Door
from rayfleet_actors.admission.seats import Visitor
from rayfleet_actors.admission.sockets import listening
from rayfleet_actors.gateway.balancer import Balancer, Refusal
from rayfleet_actors.gateway.headers import Request, credentials_of, own_response, read_request
from rayfleet_actors.gateway.preflight import answer_preflight, is_preflight
from rayfleet_actors.gateway.proxy import Exchange
from rayfleet_actors.gateway.wire import Broken, Wire
from rayfleet_actors.protocol.gateway import PublicListener, Route, Routes, Traffic
from rayfleet_actors.waiting import cancel_all, happened

MOST_CONNECTIONS = 20_000
IDLE_SECONDS = 75

log = logging.getLogger(__name__)


class _Client(Wire):
    def __init__(self, visitor: Visitor, accept: Callable[["_Client"], None]) -> None:
        super().__init__(httptools.HttpRequestParser)
        self.visitor = visitor
        self._accept = accept

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._accept(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.visitor.leave()
        super().connection_lost(exc)


class _Port(NamedTuple):
    listener: socket.socket
    accepting: asyncio.Task[None]

    async def close(self) -> None:
        await cancel_all([self.accepting])
        self.listener.close()


class Gateway:
    """Passes requests to replicas. It keeps its routes in `state`, to restart without the scheduler."""

    def __init__(self, port: int, state: Path, *, sample_seconds: float = 1) -> None:
        self.port = port
        self._file = state / "gateway.json"
        self._sample_seconds = sample_seconds
        self._routes = Routes()
        self._tokens: frozenset[str] = frozenset()
        self._balancers: dict[str, Balancer] = {}
        self._clients: dict[Wire, asyncio.Task[None]] = {}
        self._door = Door(lambda visitor: _Client(visitor, self._accept), MOST_CONNECTIONS)
        self._failed_logins = failed_logins.FailedLogins()
        self._loopback: _Port | None = None
        self._public: tuple[PublicListener, _Port] | None = None
        self._ticker: asyncio.Task[None] | None = None
        self._news = asyncio.Event()
        self._syncing = asyncio.Lock()

    async def start(self) -> None:
        with contextlib.suppress(Unavailable):  # the next sync tries again, and says why
            await self.sync(Routes.read(self._file), time.monotonic())

    async def sync(self, routes: Routes, load_after: float) -> dict[str, Traffic]:
        async with self._syncing:
            self._ticker = self._ticker or asyncio.create_task(self._tick())
            if routes != self._routes:
                self._follow(routes)
            await self._listen(routes.public)
            self._news.clear()
            return {name: balancer.traffic(load_after) for name, balancer in self._balancers.items()}

    async def news(self, wait: float) -> bool:
        await happened(self._news, wait)
        any_news = self._news.is_set()
        self._news.clear()
        return any_news

    async def close(self) -> None:
        for port in (self._loopback, self._public and self._public[1]):
            if port:
                await port.close()
        await self._door.close()
        for balancer in self._balancers.values():
            balancer.follow(None)
        tasks = [*self._clients.values(), *filter(None, [self._ticker])]
        await cancel_all(tasks)

    def _follow(self, routes: Routes) -> None:
        self._routes = routes
        own_tokens = [route.token for route in routes.services.values() if route.token]
        self._tokens = frozenset([*routes.tokens, *own_tokens])
        for name in routes.services.keys() - self._balancers.keys():
            self._balancers[name] = Balancer(name, self._news.set)
        for name, balancer in self._balancers.items():
            balancer.follow(routes.services.get(name))
        try:
            routes.write(self._file)
        except OSError as error:
            # Old routes could let a revoked token back in.
            log.warning("Cannot save the routes, so a restart will wait for the scheduler: %s", error)
            with contextlib.suppress(OSError):
                self._file.unlink()

    async def _listen(self, public: PublicListener | None) -> None:
        if self._loopback is None:
            self._loopback = self._open("127.0.0.1", self.port)
            self.port = self._loopback.listener.getsockname()[1]
        if self._public and self._public[0] != public:
            await self._public[1].close()
            self._public = None
        if public and not self._public:
            self._public = public, self._open(public.host, public.port, public)

    def _open(self, host: str, port: int, public: PublicListener | None = None) -> _Port:
        try:
            tls = None
            if public:
                tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
                tls.load_cert_chain(public.certificate, public.key)
            listener = listening(host, port)
        except OSError as error:
            cause = error if isinstance(error, ssl.SSLError) or not error.errno else os.strerror(error.errno)
            raise Unavailable(f"The gateway cannot listen on {host}:{port}: {cause}") from None
        return _Port(listener, self._door.accept_from(listener, tls))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._sample_seconds)
            for name, balancer in list(self._balancers.items()):
                balancer.tick()
                if balancer.route is None and not balancer.meter.active:
                    del self._balancers[name]
            stale = time.monotonic() - IDLE_SECONDS
            for client in self._clients:
                if client.waiting_since is not None and client.waiting_since < stale:
                    client.close()

    def _accept(self, client: _Client) -> None:
        task = asyncio.create_task(self._converse(client))
        self._clients[client] = task
        client.on_close = task.cancel
        task.add_done_callback(lambda _: self._hang_up(client))

    def _hang_up(self, client: Wire) -> None:
        task = self._clients.pop(client)
        client.close()
        if not task.cancelled() and task.exception():
            log.error("A connection failed", exc_info=task.exception())

    async def _converse(self, client: _Client) -> None:
        peer = client.visitor.address.encode()
        scheme = b"https" if client.transport.get_extra_info("sslcontext") else b"http"
        with contextlib.suppress(Broken):
            while await self._answer(client, peer, scheme):
                pass
            await client.linger()

    async def _answer(self, client: _Client, peer: bytes, scheme: bytes) -> bool:
        try:
            request = read_request(await client.head(), self._tokens)
        except Broken as error:
            if error.status:
                await client.send(own_response(error.status, f"Cannot read the request: {error}."))
            return False
        try:
            route, balancer = self._service_of(request)
            if not self._opens(request, route):
                if not is_preflight(request):
                    raise await self._refusal_of(request, client.visitor)
                await client.send(await answer_preflight(request, balancer, peer, scheme))
                return False
            if not client.visitor.take_seat(request.service):
                raise Refusal(
                    503, f"The gateway is full, and {request.service} has its share of connections."
                )
            balancer.meter.enter()
            try:
                return await Exchange(client, request, peer, scheme).run(balancer)
            finally:
                balancer.meter.leave()
        except Refusal as refusal:
            with_body = request.head.method != b"HEAD"
            await client.send(own_response(refusal.status, str(refusal), with_body=with_body))
            return False

    def _service_of(self, request: Request) -> tuple[Route, Balancer]:
        name = request.service
        route = self._routes.services.get(name)
        if route is None:
            raise Refusal(404, f"There is no service {name[:70]!r}. A service's address ends in /NAME.")
        return route, self._balancers[name]

    def _opens(self, request: Request, route: Route) -> bool:
        fleet = self._routes.tokens
        return not route.guarded or any(token == route.token or fleet.get(token) for token in request.tokens)

    async def _refusal_of(self, request: Request, visitor: Visitor) -> Refusal:
        name = request.service
        if any(token in self._tokens for token in request.tokens):
            return Refusal(403, f"This token does not open {name}.")
        advice = (
            f"{name} needs a token. Send 'Authorization: Bearer TOKEN', "
            f"with the one from: rayfleet service show {name} --token"
        )
        if not self._failed_logins.is_one_too_many(visitor.address, credentials_of(request)):
            return Refusal(401, advice)
        await asyncio.sleep(failed_logins.PAUSE_SECONDS)
        return Refusal(429, f"{failed_logins.TOO_MANY} {advice}")
