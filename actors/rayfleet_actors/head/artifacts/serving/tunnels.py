"""Joins a client's connection to a port on a node. The bytes are passed on unread."""

import asyncio
import os
import time
from contextlib import suppress
from typing import NamedTuple, cast

from rayfleet.errors import LimitExceeded
from rayfleet.protocol.tunnels import TUNNEL_PATH, TUNNEL_PROTOCOL
from rayfleet_actors.admission.seats import Visitor
from rayfleet_actors.admission.sockets import keep_alive

MOST_TICKETS = 10_000
_TICKET_SECONDS = 30
_CONNECT_SECONDS = 10
_BUFFERED_BYTES = 2**20  # in each direction, before the sender has to wait
_OPENED = f"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: {TUNNEL_PROTOCOL}\r\n\r\n"


class Ticket(NamedTuple):
    host: str
    port: int
    user: str | None
    expires_at: float


class Tickets:
    """Each opens one tunnel. They are issued on the scheduler's loop, and redeemed on any."""

    def __init__(self) -> None:
        self._unused: dict[str, Ticket] = {}

    def issue(self, host: str, port: int, user: str | None) -> str:
        """Give the path at which a tunnel to that port opens."""
        now = time.monotonic()
        for path, ticket in self._unused.copy().items():  # oldest first
            if ticket.expires_at > now:
                break
            self._unused.pop(path, None)
        if len(self._unused) >= MOST_TICKETS:
            raise LimitExceeded(f"{MOST_TICKETS} tunnels were asked for and not opened; try in a minute.")
        path = TUNNEL_PATH + os.urandom(24).hex()
        self._unused[path] = Ticket(host, port, user, now + _TICKET_SECONDS)
        return path

    def redeem(self, path: str) -> Ticket | None:
        ticket = self._unused.pop(path, None)
        return ticket if ticket and ticket.expires_at > time.monotonic() else None


class _End(asyncio.Protocol):
    """One of a tunnel's two connections. It stops reading while the other cannot write."""

    transport: asyncio.Transport
    other: "_End | None" = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_BUFFERED_BYTES)

    def data_received(self, data: bytes) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other:
            self.other.transport.close()


class _NodeEnd(_End):
    def __init__(self, client: _End) -> None:
        self.other = client

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Answer the client here, as the node may speak first."""
        super().connection_made(transport)
        keep_alive(transport.get_extra_info("socket"))
        assert self.other
        if self.other.transport.is_closing():
            transport.close()
            return
        self.other.other = self
        self.other.transport.write(_OPENED.encode())


class Tunnel(_End):
    """The client's end. It is among its server's `connections` for as long as it is open."""

    def __init__(self, visitor: Visitor, connections: set[object]) -> None:
        self._visitor = visitor
        self._connections = connections
        self._connecting: asyncio.Task[None] | None = None

    def take_over(self, transport: asyncio.Transport, ticket: Ticket | None) -> None:
        """Go on with a connection whose request to upgrade has been read."""
        self.connection_made(transport)
        self._connections.add(self)
        transport.set_protocol(self)
        if ticket is None:
            self._refuse("401 Unauthorized")
        elif not self._visitor.take_seat(ticket.user):
            self._refuse("503 Service Unavailable")
        else:
            self._connecting = asyncio.create_task(self._connect(ticket))

    async def _connect(self, ticket: Ticket) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await loop.create_connection(lambda: _NodeEnd(self), ticket.host, ticket.port)
        except OSError:  # which a time-out is, too
            self._refuse("502 Bad Gateway")

    def _refuse(self, status: str) -> None:
        with suppress(RuntimeError):  # by which uvloop says that it is closed already
            self.transport.write(
                f"HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n".encode()
            )
            self.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connections.discard(self)
        self._visitor.leave()
        if self._connecting:
            self._connecting.cancel()
