"""Takes a server's connections from their first byte until they speak HTTP."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial

from rayfleet_actors.admission.seats import Seats, Visitor
from rayfleet_actors.admission.sockets import accept_forever
from rayfleet_actors.waiting import cancel_all

HANDSHAKE_SECONDS = 20

# Gives a connection to another server before a byte is read, and says whether it has.
HandOver = Callable[[socket.socket, str, ssl.SSLContext | None], Awaitable[bool]]


class Door:
    """Counts each connection as a visitor, TLS handshakes too, which the loop's own servers would not.

    The protocol that `protocol_for` makes must let its visitor leave when the connection is lost.
    """

    def __init__(
        self,
        protocol_for: Callable[[Visitor], asyncio.Protocol],
        most_connections: int,
        hand_over: HandOver | None = None,
    ) -> None:
        self._protocol_for = protocol_for
        self._seats = Seats(most_connections)
        self._hand_over = hand_over
        self._tasks: set[asyncio.Task[None]] = set()

    def accept_from(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> asyncio.Task[None]:
        return self._spawn(accept_forever(listener, partial(self.take, tls=tls)))

    def take(self, connection: socket.socket, address: str, tls: ssl.SSLContext | None) -> None:
        """Serve a connection from which nothing has been read."""
        self._spawn(self._begin(connection, address, tls))

    async def close(self) -> None:
        """Stop accepting, and drop the connections that have no protocol yet."""
        await asyncio.sleep(0)  # for connections that were just accepted
        await cancel_all(self._tasks)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _begin(self, connection: socket.socket, address: str, tls: ssl.SSLContext | None) -> None:
        visitor = Visitor(self._seats, address, drop=partial(_shut, connection))
        try:
            if self._hand_over and await self._hand_over(connection, address, tls):
                visitor.leave()
                return
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                partial(self._protocol_for, visitor),
                connection,
                ssl=tls,
                ssl_handshake_timeout=HANDSHAKE_SECONDS if tls else None,
            )
            visitor.drop = transport.abort
        except OSError:  # the client has gone, or failed the handshake
            visitor.leave()
        except BaseException:
            visitor.leave()
            connection.close()
            raise


def _shut(connection: socket.socket) -> None:
    """End a connection under whatever is waiting on it, which then sees its end and closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
