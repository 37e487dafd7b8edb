"""uvicorn's HTTP, with the limits that it lacks on the time and the size of a request, and tunnels."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rayfleet.protocol.tunnels import TUNNEL_PROTOCOL
from rayfleet_actors.admission.seats import Visitor
from rayfleet_actors.head.artifacts.serving.tunnels import Tickets, Tunnel

MOST_HEAD_BYTES = 128 * 1024
_MOST_PIPELINED = 16
_LEAST_BODY_BYTES = 1024  # fewer than this are no progress
_LOOKS_PER_DEADLINE = 6


class LimitedProtocol(HttpToolsProtocol):
    """Drops a client that owes a request, or the rest of one, for too long.

    It looks at the connection now and then, as a timer for each request would slow them all.
    """

    def __init__(
        self,
        visitor: Visitor,
        stranger_seconds: float,
        seconds: float,
        tickets: Tickets | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._tickets = tickets
        self._visitor = visitor
        self._stranger_seconds = stranger_seconds
        self._seconds = seconds
        self._has_new_request = False
        self._body_bytes = 0  # since it last made progress
        self._head_bytes = 0
        self._owes_since = self.loop.time()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._visitor.leave()
        self._next_look.cancel()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)  # until the parser finds the end of a head, or a body, in them
        super().data_received(data)
        if self._head_bytes > MOST_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MOST_HEAD_BYTES // 1024} KiB.")

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= _MOST_PIPELINED:
            raise ValueError("too many requests wait on one connection")  # uvicorn answers 400, and closes
        self._head_bytes = 0
        self._has_new_request = True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def _should_upgrade(self) -> bool:
        is_idle = self.cycle is None or self.cycle.response_complete
        return is_idle and self._get_upgrade() == TUNNEL_PROTOCOL.encode()

    def handle_websocket_upgrade(self) -> None:
        """Hand the connection to a tunnel. uvicorn calls this for whichever upgrade was agreed to."""
        self._next_look.cancel()
        self.connections.discard(self)
        ticket = self._tickets.redeem(self.url.decode(errors="replace")) if self._tickets else None
        Tunnel(self._visitor, cast(set[object], self.connections)).take_over(self.transport, ticket)

    def _look(self) -> None:
        now = self.loop.time()
        if not self._is_holding_us_up():
            self._owes_since = now
            self._has_new_request = False
            self._body_bytes = 0
        seconds = self._stranger_seconds if self._visitor.is_stranger else self._seconds
        self._next_look = self.loop.call_later(seconds / _LOOKS_PER_DEADLINE, self._look)
        if now - self._owes_since >= seconds:
            self.transport.abort()

    def _is_holding_us_up(self) -> bool:
        if self._has_new_request or self.transport.get_write_buffer_size():
            return False  # whether it reads what was written is for the kernel to watch
        if self.cycle is None or self.cycle.response_complete:
            return True
        return self.cycle.more_body and not self.flow.read_paused and self._body_bytes < _LEAST_BODY_BYTES
