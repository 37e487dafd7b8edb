"""Runs a command beside a running action, and forwards its ports to this machine."""

import codecs
import io
import logging
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, Self

from rayfleet.client.session import POLL, Deadline, Session
from rayfleet.errors import Conflict, FleetError, InvalidInput, Unavailable
from rayfleet.protocol.terminals import Size
from rayfleet.storage.platforms import join_interruptibly

_log = logging.getLogger("rayfleet")
_PART_BYTES = 2**18


class Stream:
    """Bytes to and from a command or a port of an action.

    No request is repeated, as that could lose or double bytes: a broken stream is an error.
    """

    def __init__(self, session: Session, action_path: str, target: dict[str, object]) -> None:
        self._session = session
        opened = session.json("POST", f"{action_path}/streams", target, repeatable=False)
        self._path = f"/v1/streams/{opened['stream']}"

    def write(self, data: bytes) -> None:
        self._session.send("POST", self._path, data, repeatable=False, patience=0)

    def resize(self, size: Size) -> None:
        self._session.json("PUT", f"{self._path}/size", size._asdict(), patience=0)

    def close(self) -> None:
        with suppress(FleetError):
            self._session.send("DELETE", self._path, patience=0, deadline=Deadline(0))

    def feed(self, read: Callable[[int], bytes]) -> None:
        """Send what `read` gives, in the background, until the input ends."""

        def copy() -> None:
            with suppress(FleetError):  # the reading side reports it
                while True:
                    try:
                        data = read(_PART_BYTES)
                    except (OSError, ValueError):
                        data = b""
                    self.write(data)
                    if not data:
                        return

        threading.Thread(target=copy, daemon=True).start()

    def receive(self, out: Callable[[bytes], object], err: Callable[[bytes], object]) -> int | None:
        """Pass on both outputs until the stream closes. Returns the exit code, if there is one."""
        try:
            while True:
                reply = self._session.send(
                    "GET", self._path, query={"wait": POLL}, repeatable=False, patience=0
                )
                split = int(reply.headers["rayfleet-out"])
                for write, data in ((out, reply.body[:split]), (err, reply.body[split:])):
                    if data:
                        write(data)
                if (code := reply.headers.get("rayfleet-closed")) is not None:
                    return int(code) if code else None
        finally:
            self.close()


def run_beside(
    session: Session,
    action_path: str,
    command: object,
    stdin: BinaryIO | None,
    stdout: BinaryIO | None,
    stderr: BinaryIO | None,
) -> int:
    stream = Stream(session, action_path, {"command": command})
    stream.feed(_reader(stdin or io.BytesIO()))
    code = stream.receive(_writer(stdout or sys.stdout), _writer(stderr or sys.stderr))
    if code is None:
        raise Unavailable("The command was cut off before it ended; see whether its action still runs.")
    return code


def _reader(file: Any) -> Callable[[int], bytes]:
    source = getattr(file, "buffer", file)
    own: Any = getattr(sys.__stdin__, "buffer", None)
    if source is own:
        source = source.raw  # a thread that waits inside the buffered one aborts the interpreter's exit
    read: Callable[[int], bytes] = getattr(source, "read1", source.read)
    return read


def _writer(file: Any) -> Callable[[bytes], object]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    sink = getattr(file, "buffer", file)

    def write(data: bytes) -> None:
        sink.write(decoder.decode(data) if isinstance(sink, io.TextIOBase) else data)
        sink.flush()

    return write


class PortForward:
    """Listens on `port` of this machine's loopback until it is closed."""

    def __init__(self, session: Session, action_path: str, port: int, local_port: int) -> None:
        if not (0 < port < 65536 and 0 <= local_port < 65536):
            raise InvalidInput("A port is a number from 1 to 65535.")
        view = session.json("GET", action_path)
        if view["state"] != "running":
            raise Conflict(f"Action {view['id']} is {view['state']}; only a running one has ports.")
        self._session = session
        self._action_path = action_path
        self._target = port
        self._connections: set[socket.socket] = set()
        try:
            self._listener = socket.create_server(("127.0.0.1", local_port))
        except OSError as error:
            raise InvalidInput(
                f"Cannot listen on port {local_port}: {error.strerror}. Choose another."
            ) from None
        self.port: int = self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Block until it is closed, or until Ctrl-C."""
        join_interruptibly(self._thread)

    def close(self) -> None:
        for each in [self._listener, *self._connections]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits on it
        self._listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._connections.add(connection)
                threading.Thread(target=self._relay, args=(connection,), daemon=True).start()

    def _relay(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            try:
                stream = Stream(self._session, self._action_path, {"port": self._target})
                stream.feed(connection.recv)
                stream.receive(connection.sendall, connection.sendall)
            except FleetError as error:
                _log.warning("A connection to port %s failed. %s", self._target, error)
            finally:
                self._connections.discard(connection)
                connection.shutdown(socket.SHUT_RDWR)
