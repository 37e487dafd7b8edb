"""Messages over a socket that may be replaced at any byte, without losing or repeating one."""

import socket
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

Part = bytes | bytearray | memoryview

BEAT_SECONDS = 5  # a worker says something at least this often
_HEADER = struct.Struct("<BQdI")  # the kind, the number, the seconds, and how many parts follow
_SIZE = struct.Struct("<Q")
_COPIED_BYTES = 2**16  # smaller parts are joined, to save system calls
_READ_BYTES = 2**18
_WRITE_BYTES = 2**20
_CALLS_IN_A_TURN = 32  # system calls, after which other sockets get their turn
_ACKNOWLEDGED_BYTES = 2**18


class Kind(IntEnum):
    """A message's number is that of its call, unless something else is said."""

    RECEIVED = 0  # the number counts bytes, which the other side may now forget
    # To a worker.
    SETUP = 1  # its settings as JSON, and then the initializer
    CALL = 2  # a function with its arguments
    FUNCTION = 3  # for the chunks that follow
    CHUNK = 4  # lists of arguments
    CANCEL = 5
    END = 6
    # From a worker.
    READY = 7
    RESULT = 8
    ERROR = 9  # with number 0, the initializer's
    CANCELLED = 10
    GIVEN_BACK = 11  # not started, as the call before it takes long
    OUTPUT = 12  # the number is 1 for stdout, and 2 for stderr
    DIED = 13  # with number 0, outside any call
    TIMED_OUT = 14


class Message(NamedTuple):
    kind: int
    number: int = 0
    parts: Sequence[Part] = ()
    seconds: float = 0.0  # that the call took


class Wire:
    """One end. If it is `resumable`, it keeps what it has sent until the other end has acknowledged it.

    `not_now` are the errors by which its socket says that it would block.
    """

    def __init__(self, *, resumable: bool, not_now: tuple[type[OSError], ...] = (BlockingIOError,)) -> None:
        self.socket: socket.socket | None = None
        self.received = 0
        self.unsent_bytes = 0
        self._resumable = resumable
        self._not_now = not_now
        self._joined = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._kept: deque[memoryview] = deque()
        self._kept_from = 0  # counted in all that was ever put
        self._acknowledge_at = _ACKNOWLEDGED_BYTES
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._arrived: list[Message] = []
        self._places = self._parse()
        self._place = next(self._places)

    def attach(self, connection: socket.socket, peer_received: int = 0) -> None:
        """Go on over this socket, from where the other end has got to."""
        self.detach()
        self.socket = connection
        if self._resumable:
            self._seal()
            self._forget(peer_received)
            self._unsent = self._kept.copy()
            self.unsent_bytes = sum(map(len, self._unsent))

    def can_resume_at(self, peer_received: int) -> bool:
        return peer_received >= self._kept_from

    def detach(self) -> None:
        if self.socket:
            self.socket.close()
            self.socket = None

    def put(self, message: Message) -> None:
        """Queue a message for `flush`. Its large parts are not copied, so they must not change."""
        kind, number, parts, seconds = message
        sizes = list(map(len, parts))
        header = _HEADER.pack(kind, number, seconds, len(parts)) + b"".join(map(_SIZE.pack, sizes))
        self._joined += header
        self.unsent_bytes += len(header) + sum(sizes)
        for part in parts:
            if len(part) < _COPIED_BYTES:
                self._joined += part
            else:
                self._seal()
                self._queue(memoryview(part))

    def acknowledge(self) -> None:
        self._acknowledge_at = self.received + _ACKNOWLEDGED_BYTES
        self.put(Message(Kind.RECEIVED, self.received))

    def flush(self) -> None:
        """Send some or all of what is queued. Raises OSError if the connection has broken."""
        assert self.socket
        self._seal()
        for _ in range(_CALLS_IN_A_TURN):
            if not self._unsent:
                return
            first = self._unsent[0]
            try:
                count = self.socket.send(first[:_WRITE_BYTES])
            except self._not_now:
                return
            self.unsent_bytes -= count
            if count < len(first):
                self._unsent[0] = first[count:]
            else:
                self._unsent.popleft()

    def read(self) -> bool:
        """Receive once, for `take`, and say whether anything came. Raises OSError at the connection's end."""
        assert self.socket
        is_direct = len(self._place) >= _READ_BYTES
        try:
            count = self.socket.recv_into(self._place if is_direct else self._scratch)
        except self._not_now:
            return False
        if not count:
            raise ConnectionResetError("the other end has closed the connection")
        self.received += count
        if is_direct:
            self._advance(count)
        else:
            self._distribute(self._scratch[:count])
        if self._resumable and self.received >= self._acknowledge_at:
            self.acknowledge()
        return True

    def take(self) -> list[Message]:
        """Give the messages that have arrived whole since the last call."""
        arrived = self._arrived
        self._arrived = []
        return arrived

    def _distribute(self, data: memoryview) -> None:
        while data:
            count = min(len(data), len(self._place))
            self._place[:count] = data[:count]
            data = data[count:]
            self._advance(count)

    def _advance(self, count: int) -> None:
        self._place = self._place[count:]
        while not self._place:
            self._place = next(self._places)

    def _parse(self) -> Iterator[memoryview]:
        """Yield the places that the next bytes fill, each of which is full when this goes on."""
        header = memoryview(bytearray(_HEADER.size))
        while True:
            yield header
            yield from self._parse_rest(*_HEADER.unpack(header))

    def _parse_rest(self, kind: int, number: int, seconds: float, count: int) -> Iterator[memoryview]:
        sizes = memoryview(bytearray(count * _SIZE.size))
        yield sizes
        parts = [bytearray(size) for [size] in _SIZE.iter_unpack(sizes)]
        for part in parts:
            yield memoryview(part)
            if len(part) >= _COPIED_BYTES:  # the other end keeps all of it until it hears of the last byte
                self._acknowledge_at = 0
        if kind == Kind.RECEIVED:
            self._forget(number)
        else:
            self._arrived.append(Message(kind, number, parts, seconds))

    def _seal(self) -> None:
        if self._joined:
            self._queue(memoryview(self._joined))
            self._joined = bytearray()

    def _queue(self, piece: memoryview) -> None:
        self._unsent.append(piece)
        if self._resumable:
            self._kept.append(piece)

    def _forget(self, received: int) -> None:
        while self._kept and self._kept_from < received:
            first = self._kept.popleft()
            count = min(len(first), received - self._kept_from)
            self._kept_from += count
            if count < len(first):
                self._kept.appendleft(first[count:])
