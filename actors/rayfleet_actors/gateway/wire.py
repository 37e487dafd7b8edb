"""One HTTP/1.1 connection, to a client or a replica: parsed by llhttp, with flow control both ways."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import httptools

MOST_HEAD_BYTES = 64 * 1024
_BUFFER_BYTES = 256 * 1024
_LINGER_SECONDS = 10

Headers = list[tuple[bytes, bytes]]


class Broken(Exception):
    """The peer went away, or sent something that is not HTTP."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # to answer with, if the peer is still there


@dataclass(slots=True)
class Head:
    """The start of a request or of a response."""

    method: bytes
    target: bytes
    status: int
    headers: Headers  # names in lower case
    version: str
    keep_alive: bool
    websocket: bool
    length: int | None
    chunked: bool


class Wire(asyncio.Protocol):
    """Yields each message as its head, then parts of its body, then an empty part."""

    transport: asyncio.Transport

    def __init__(self, parser: type[httptools.HttpRequestParser | httptools.HttpResponseParser]) -> None:
        self.closed = False
        self.on_close: Callable[[], object] | None = None
        self.waiting_since: float | None = None  # for the peer's next head, or part of a body
        self._parser_type = parser
        self._parser: Any = parser(self)
        self._parts: deque[Head | bytes] = deque()
        self._buffered = self._unparsed = 0
        self._paused = self._raw = self._in_message = self._ends_at_close = False
        self._declined: Head | None = None
        self._broken: Broken | None = None
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._target = b""
        self._headers: Headers = []

    async def head(self) -> Head:
        return cast(Head, self._take() if self._parts else await self._next())

    async def body(self) -> bytes:
        """Give the next part of the body; after a switch to WebSocket, whatever arrives."""
        return cast(bytes, self._take() if self._parts else await self._next())

    def body_at_hand(self) -> tuple[bytes, bool]:
        """Give what has arrived of the body, and whether that is the end of it."""
        parts: list[bytes] = []
        while self._parts:
            if not (part := cast(bytes, self._take())):
                return b"".join(parts), True
            parts.append(part)
        return b"".join(parts), False

    @property
    def quiet(self) -> bool:
        return not (self._parts or self._broken or self._unparsed or self.transport.is_closing())

    async def send(self, data: bytes) -> None:
        if self.closed or self.transport.is_closing():
            raise Broken("the connection was closed")
        self.transport.write(data)
        if self._writable is not None:
            await asyncio.shield(self._writable)

    def close(self) -> None:
        """Close the connection. What was sent is still delivered."""
        self.transport.close()

    async def linger(self) -> None:
        """Ignore the rest: closing on unread data resets the connection, and the peer loses its answer."""
        if self.closed or not (self._in_message or self._broken):
            return
        self._broken = self._broken or Broken("the connection is closing")
        if self._paused:
            self.transport.resume_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while not self.closed:
                    self._readable = asyncio.get_running_loop().create_future()
                    await self._readable

    async def _next(self) -> Head | bytes:
        self.waiting_since = None if self._raw else time.monotonic()
        while not self._parts:
            if self._broken:
                raise self._broken
            self._readable = asyncio.get_running_loop().create_future()
            await self._readable
        return self._take()

    def _take(self) -> Head | bytes:
        part = self._parts.popleft()
        self.waiting_since = None
        if not self._parts:
            self._buffered = 0
            if self._paused and not self._broken:
                self._paused = False
                self.transport.resume_reading()
        return part

    def _wake(self) -> None:
        if self._readable is not None and not self._readable.done():
            self._readable.set_result(None)

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._broken:
            return
        before = len(self._parts)
        self._feed(data)
        if len(self._parts) == before:
            self._unparsed += len(data)
            if self._unparsed > MOST_HEAD_BYTES:
                self._broken = _too_long()
        else:
            self._unparsed = 0
            self._buffered += len(data)
            if self._buffered > _BUFFER_BYTES and not self._paused:
                self._paused = True
                self.transport.pause_reading()
        self._wake()

    def _feed(self, data: bytes) -> None:
        try:
            if not self._raw:
                self._parser.feed_data(data)
            elif data:
                self._parts.append(data)
        except httptools.HttpParserUpgrade as upgrade:
            data = data[upgrade.args[0] :]
            if (head := self._declined) is None:
                self._raw = True
            else:
                # The parser skips the body of any upgrade, such as Java's offer of h2c with each POST.
                self._declined, self._parser = None, self._parser_type(self)
                lines = b"".join(b"%s: %s\r\n" % header for header in head.headers if header[0] != b"upgrade")
                data = b"%s %s HTTP/1.1\r\n%s\r\n%s" % (head.method, head.target, lines, data)
            self._feed(data)
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._broken = cause if isinstance(cause, Broken) else Broken(f"not valid HTTP: {error}", 400)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        if self._ends_at_close and exc is None and not self._broken:
            self._parts.append(b"")
        self._broken = self._broken or Broken("the connection was closed")
        self._wake()
        self.resume_writing()
        if self.on_close is not None:
            self.on_close()

    def pause_writing(self) -> None:
        self._writable = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        if self._writable is not None:
            self._writable.set_result(None)
            self._writable = None

    # Called by the parser.

    def on_message_begin(self) -> None:
        self._target, self._headers, self._in_message = b"", [], True

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser, headers, self._headers = self._parser, self._headers, []  # trailers go nowhere
        length, chunked, websocket, size = None, False, False, len(self._target)
        for name, value in headers:
            size += len(name) + len(value)
            if name == b"content-length":
                length = int(value)
            elif name == b"transfer-encoding":
                if chunked or value.strip().lower() != b"chunked":
                    raise Broken("the only Transfer-Encoding supported is chunked", 501)
                chunked = True
            elif name == b"upgrade":
                websocket = value.strip().lower() == b"websocket" and parser.should_upgrade()
        if size > MOST_HEAD_BYTES:
            raise _too_long()
        asks = self._parser_type is httptools.HttpRequestParser
        method, status = (parser.get_method(), 0) if asks else (b"", parser.get_status_code())
        if method == b"CONNECT":
            raise Broken("CONNECT is not supported", 501)
        websocket = websocket and not (asks and (length or chunked))
        version, keep_alive = parser.get_http_version(), parser.should_keep_alive()
        head = Head(method, self._target, status, headers, version, keep_alive, websocket, length, chunked)
        if parser.should_upgrade() and not websocket:
            if not asks:
                raise Broken("switched to a protocol other than WebSocket")
            self._declined = head
        else:
            self._ends_at_close = not asks and length is None and not chunked
            self._parts.append(head)

    def on_body(self, part: bytes) -> None:
        if part:
            self._parts.append(part)

    def on_message_complete(self) -> None:
        self._in_message = self._ends_at_close = False
        if self._declined is None:
            self._parts.append(b"")


def _too_long() -> Broken:
    return Broken(f"the headers are over {MOST_HEAD_BYTES // 1024} KiB", 431)


def chunk(data: bytes, last: bool) -> bytes:
    return (b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + (b"0\r\n\r\n" if last else b"")
