"""One request's way to a replica, and its response's way back."""

import asyncio
import contextlib
import socket
import struct
import time

from rayfleet_actors.gateway.balancer import Balancer, Refusal
from rayfleet_actors.gateway.headers import Request, request_head, response_head
from rayfleet_actors.gateway.replica import Replica
from rayfleet_actors.gateway.wire import Broken, Head, Wire, chunk

_IDEMPOTENT = frozenset({b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE"})
_MOST_CONNECTS = 5
# The slowest that a body of a declared length may come. A chunked one may be a stream of small messages.
_LEAST_BYTES = 1024
_LEAST_BYTES_WITHIN = 75


class Exchange:
    def __init__(self, client: Wire, request: Request, peer: bytes, scheme: bytes) -> None:
        self._client = client
        self._request = request
        self._peer = peer
        self._scheme = scheme
        body, self._whole = client.body_at_hand()
        self._uploaded = self._whole
        self._first_part = self._framed(body, self._whole)
        self._trickled_for = 0.0
        self._trickled_bytes = 0
        self._upload: asyncio.Task[None] | None = None

    async def run(self, balancer: Balancer) -> bool:
        """Pass the request on, and say whether the client's connection can carry another.

        Raises Refusal if no response has begun.
        """
        # A replica that hangs up may have acted, so only what is safe to repeat goes to another.
        may_repeat = self._whole and self._request.head.method in _IDEMPOTENT
        problem = None
        for _ in range(_MOST_CONNECTS):
            replica, upstream = await balancer.acquire(), None
            try:
                try:
                    upstream = await replica.connection()
                    response = await self._ask(replica, upstream)
                except Broken as error:
                    problem = error
                    if upstream is not None:
                        if not may_repeat:
                            break
                        may_repeat = False
                    continue
                keep_client, keep_upstream = await self._relay(response, replica, upstream)
                if keep_upstream:
                    replica.keep(upstream)
                    upstream = None
                return keep_client
            finally:
                if self._upload is not None:
                    self._upload.cancel()
                if upstream is not None:
                    upstream.transport.abort()  # which tells the replica to give up on the request
                balancer.release(replica)
        raise Refusal(502, f"A replica of {balancer.name} did not answer: {problem}.")

    async def _ask(self, replica: Replica, upstream: Wire) -> Head:
        # Made for each replica, since those of two versions may differ in the path that they expect.
        head = request_head(self._request, self._peer, self._scheme, replica.endpoint.keep_prefix)
        try:
            await upstream.send(head + self._first_part)
            if not self._whole:
                self._upload = asyncio.create_task(self._send_body(upstream))
            response = await self._final_response(upstream)
        except (Broken, asyncio.CancelledError):
            replica.left_unanswered = True
            raise
        replica.note_answer()
        return response

    async def _final_response(self, upstream: Wire) -> Head:
        while True:
            response = await upstream.head()
            if response.status == 101 and not (response.websocket and self._request.head.websocket):
                raise Broken("it switched protocols unasked")
            if response.status >= 200 or response.status == 101:
                return response
            await upstream.body()

    async def _send_body(self, upstream: Wire) -> None:
        """Send the rest of the body. It runs beside the wait for a response, which may begin first."""
        try:
            if self._request.expects_continue:
                await self._client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            while not self._uploaded:
                part = await self._next_part()
                self._uploaded = not part
                with contextlib.suppress(Broken):  # its response, or the lack of one, says why
                    await upstream.send(self._framed(part, self._uploaded))
        except Broken:
            self._client.close()

    async def _next_part(self) -> bytes:
        """Give more of the request's body, or raise Broken if it only trickles."""
        began = time.monotonic()
        part = await self._client.body()
        self._trickled_for += time.monotonic() - began
        self._trickled_bytes += len(part)
        if self._trickled_bytes >= _LEAST_BYTES or self._request.head.chunked:
            self._trickled_for = 0
            self._trickled_bytes = 0
        elif self._trickled_for > _LEAST_BYTES_WITHIN:
            raise Broken("its body comes too slowly")
        return part

    async def _relay(self, response: Head, replica: Replica, upstream: Wire) -> tuple[bool, bool]:
        """Pass the response back, and say whether the client's and the replica's connection can be reused."""
        client, asked = self._client, self._request.head
        empty = asked.method == b"HEAD" or response.status in (101, 204, 304)
        unsized = response.length is None and not empty
        chunked = unsized and asked.version == "1.1"
        keep_client = asked.keep_alive and self._uploaded and not asked.websocket and chunked == unsized
        head = response_head(
            response,
            self._request,
            self._scheme,
            keep_prefix=replica.endpoint.keep_prefix,
            chunked=chunked,
            close=not keep_client,
        )
        if response.websocket:
            await upstream.body()
            await client.send(head)
            await _tunnel(client, upstream)
            return False, False
        part, last = (b"", True) if asked.method == b"HEAD" else upstream.body_at_hand()
        try:
            await client.send(head + (chunk(part, last) if chunked else part))
            while not last:
                part = await upstream.body()
                more, last = upstream.body_at_hand() if part else (b"", True)
                await client.send(chunk(part + more, last) if chunked else part + more)
        except Broken:
            if unsized and not chunked:
                _reset(client)
            raise
        # The parser cannot be told that a response to HEAD has no body.
        reusable = response.keep_alive and keep_client and asked.method != b"HEAD"
        return keep_client, reusable

    def _framed(self, part: bytes, last: bool) -> bytes:
        return chunk(part, last) if self._request.head.chunked else part


async def _tunnel(client: Wire, upstream: Wire) -> None:
    async def copy(source: Wire, sink: Wire) -> None:
        with contextlib.suppress(Broken):
            while True:
                await sink.send(await source.body())

    client.on_close = None  # its last frames still have to be passed on
    copies = [asyncio.create_task(copy(client, upstream)), asyncio.create_task(copy(upstream, client))]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in copies:
            task.cancel()


def _reset(client: Wire) -> None:
    """Reset the connection. Where closing ends a body, a plain close would pass half off as whole."""
    if not client.closed:
        linger = struct.pack("ii", 1, 0)
        client.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        client.transport.abort()
