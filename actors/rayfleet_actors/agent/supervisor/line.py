"""The supervisor's end of the line to the agent, and the loop that waits on its descriptors."""

import json
import select
import socket
from collections.abc import Callable
from contextlib import suppress

from rayfleet_actors.agent.supervisor.protocol import Message

READ_BYTES = 2**16


class Poller:
    """Calls a function whenever its descriptor is ready."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], object]] = {}

    def watch(self, descriptor: int, reader: Callable[[], object]) -> None:
        self._epoll.register(descriptor, select.EPOLLIN)
        self._readers[descriptor] = reader

    def unwatch(self, descriptor: int) -> None:
        self._epoll.unregister(descriptor)
        del self._readers[descriptor]

    def wake_when_writable(self, descriptor: int, wanted: bool) -> None:
        self._epoll.modify(descriptor, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def poll(self, timeout: float | None) -> None:
        for descriptor, _ in self._epoll.poll(timeout):
            if reader := self._readers.get(descriptor):
                with suppress(BlockingIOError):
                    reader()


class AgentLine:
    """The connection of the agent that came last, if any. It never blocks the supervisor."""

    def __init__(self, poller: Poller, on_order: Callable[[bytes], None]) -> None:
        self._poller = poller
        self._on_order = on_order
        self._socket: socket.socket | None = None
        self._inbox = bytearray()
        self._outbox = bytearray()
        self.backed_up = False  # the agent has yet to read what was sent

    @property
    def connected(self) -> bool:
        return self._socket is not None

    def accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        self._drop()  # with its unread orders, so that what the new agent finds on disk is complete
        connection.setblocking(False)
        self._socket = connection
        self._poller.watch(connection.fileno(), self._read)

    def send(self, message: Message) -> None:
        """Queue a message until the next `flush`. With no agent, it is dropped."""
        if self._socket:
            self._outbox += json.dumps(message).encode() + b"\n"

    def flush(self) -> None:
        if not (self._socket and self._outbox):
            return
        try:
            sent = self._socket.send(self._outbox)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._drop()
            return
        del self._outbox[:sent]
        if self.backed_up != bool(self._outbox):
            self.backed_up = bool(self._outbox)
            self._poller.wake_when_writable(self._socket.fileno(), self.backed_up)

    def _read(self) -> None:
        assert self._socket
        data = b""
        with suppress(ConnectionError):
            data = self._socket.recv(READ_BYTES)
        if not data:
            self._drop()
            return
        self._inbox += data
        *orders, self._inbox = self._inbox.split(b"\n")
        for order in orders:
            self._on_order(bytes(order))

    def _drop(self) -> None:
        if self._socket:
            self._poller.unwatch(self._socket.fileno())
            self._socket.close()
        self._socket = None
        self.backed_up = False
        self._inbox.clear()
        self._outbox.clear()
