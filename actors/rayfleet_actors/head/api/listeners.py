"""The API's ports. A connection that is for the file server is passed to its loop before a byte is read."""

import asyncio
import socket
import ssl
from contextlib import suppress

from starlette.types import ASGIApp, Receive, Scope, Send

from rayfleet.errors import Unavailable
from rayfleet.storage.repository import FILES_PATH, FILES_PROTOCOL
from rayfleet_actors.admission.sockets import listening, until_readable
from rayfleet_actors.head.artifacts.serving import FileServer
from rayfleet_actors.head.artifacts.serving.connections import LOOPBACK as LOOPBACK
from rayfleet_actors.head.artifacts.serving.connections import Connections

_FIRST_BYTES_WITHIN = 5
_FILE_REQUESTS = (f"GET {FILES_PATH}".encode(), f"PUT {FILES_PATH}".encode())
_TLS_HANDSHAKE = b"\x16"
_TLS_HEADER_BYTES = 5
_MOST_TLS_RECORD_BYTES = 2**14


class Listeners:
    """The ports of one application, served on the running event loop."""

    def __init__(self, app: ASGIApp, files: FileServer | None = None) -> None:
        self._app = app
        self._files = files
        self._connections = Connections(self._answer, self._hand_to_files, files.tickets if files else None)
        self._sockets: list[tuple[socket.socket, ssl.SSLContext | None]] = []

    def bind(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        """Take a port, or raise Unavailable. Its connections wait until `serve`."""
        try:
            self._sockets.append((listening(host, port), tls))
        except OSError as error:
            raise Unavailable(
                f"The API cannot listen on {host} port {port}: {error.strerror}. Free it, or choose another."
            ) from None

    async def serve(self) -> None:
        """Start answering on every port that was bound."""
        for listener, tls in self._sockets:
            self._connections.door.accept_from(listener, tls)

    async def close(self) -> None:
        """Drop every connection, and free the ports."""
        await self._connections.close()
        for listener, _ in self._sockets:
            listener.close()

    async def _hand_to_files(
        self, connection: socket.socket, address: str, tls: ssl.SSLContext | None
    ) -> bool:
        if self._files and await _is_for_files(connection, is_tls=tls is not None):
            with suppress(Unavailable):
                self._files.adopt(connection, address, tls)
                return True
        return False

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A proxy in front of `fleet.listen` does not ask for the file server by name, and is served here.
        if self._files and scope["path"].startswith(FILES_PATH):
            await self._files.app(scope, receive, send)
        else:
            await self._app(scope, receive, send)


async def _is_for_files(connection: socket.socket, is_tls: bool) -> bool:
    """Tell from the request's first line, or under TLS from the protocols that the greeting offers."""
    with suppress(OSError):  # which a time-out is, too
        async with asyncio.timeout(_FIRST_BYTES_WITHIN):
            if not is_tls:
                return await _peek(connection, len(_FILE_REQUESTS[0])) in _FILE_REQUESTS
            header = await _peek(connection, _TLS_HEADER_BYTES)
            size = int.from_bytes(header[3:])
            if header.startswith(_TLS_HANDSHAKE) and size <= _MOST_TLS_RECORD_BYTES:
                offer = bytes([len(FILES_PROTOCOL)]) + FILES_PROTOCOL.encode()
                return offer in await _peek(connection, _TLS_HEADER_BYTES + size)
    return False


async def _peek(connection: socket.socket, size: int) -> bytes:
    """Give a connection's first bytes, and leave them unread. There are fewer only if it has ended."""
    with suppress(BlockingIOError):
        if len(first := connection.recv(size, socket.MSG_PEEK)) == size:
            return first
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
    try:
        await until_readable(connection)
    finally:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return connection.recv(size, socket.MSG_PEEK)
