"""One SSH connection to an attempt, as one of the agent's streams."""

import asyncio
import hashlib
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import asyncssh
from asyncssh.stream import SSHTCPStreamSession, SSHUNIXStreamSession
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rayfleet_actors.agent.launchers.launcher import Running
from rayfleet_actors.agent.launchers.streams import SocketStream
from rayfleet_actors.agent.ssh.forwards import addresses_of_port, addresses_of_socket, open_forward
from rayfleet_actors.agent.ssh.inside import Inside
from rayfleet_actors.agent.ssh.sessions import Session
from rayfleet_actors.protocol.messages import StreamData
from rayfleet_actors.waiting import cancel_all, first_of

_BUFFER_BYTES = 2**21
_LOOK_SECONDS = 0.5
# Clients prefer ChaCha20 where it is offered, which here costs several times as much.
_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr")

logging.getLogger("asyncssh").setLevel(logging.WARNING)  # it would log each command


@cache
def _host_key() -> asyncssh.SSHKey:
    """Give the one key that all nodes have, so that a client which remembers keys never sees it change.

    It is no secret, and proves nothing: the way to the head has already said who is at each end.
    """
    key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(b"rayfleet's SSH host key").digest())
    unencrypted = serialization.NoEncryption()
    text = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, unencrypted)
    return asyncssh.import_private_key(text)


class _Server(asyncssh.SSHServer):
    """What is not defined here is refused: listening for -R, and tunnels."""

    def __init__(self, inside: Inside) -> None:
        self._inside = inside

    def begin_auth(self, username: str) -> bool:
        return False  # the head has checked the token, and whose action it is

    def session_requested(self) -> Session:
        return Session(self._inside)

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        return open_forward(self._inside, addresses_of_port(dest_host, dest_port), SSHTCPStreamSession)

    def unix_connection_requested(self, dest_path: str) -> Any:
        return open_forward(self._inside, addresses_of_socket(dest_path), SSHUNIXStreamSession)


class SshStream:
    """Implements `Stream`. It ends with its attempt, and says so as its errors."""

    def __init__(self, running: Callable[[], Running | None], deputy: str) -> None:
        self._running = running
        self._unread = bytearray()
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._end: StreamData | None = None
        self._inside = Inside(running, deputy, self._has_room)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        near, far = socket.socketpair()
        self._line = SocketStream(*await asyncio.open_connection(sock=near, limit=_BUFFER_BYTES))
        self._tasks = [asyncio.create_task(self._serve(far)), asyncio.create_task(self._collect())]

    async def write(self, data: bytes) -> None:
        await self._line.write(data)

    async def read(self) -> StreamData:
        while not self._unread:
            if self._end:
                return self._end
            self._has_news.clear()
            await self._has_news.wait()
        data = bytes(self._unread[:_BUFFER_BYTES])
        del self._unread[:_BUFFER_BYTES]
        if len(self._unread) < _BUFFER_BYTES:
            self._has_room.set()
        return StreamData(out=data)

    async def close(self) -> None:
        await self._line.close()
        await cancel_all(self._tasks)
        self._finish(StreamData(closed=True))
        await self._inside.close()

    def _finish(self, end: StreamData) -> None:
        self._end = self._end or end
        self._has_news.set()

    async def _collect(self) -> None:
        """Take what the server writes at once, since asyncssh would buffer it without a limit.

        The attempt's programs are then not read while too much waits here, whatever window the client gave.
        """
        while data := (await self._line.read()).out:
            self._unread += data
            self._has_news.set()
            if len(self._unread) >= _BUFFER_BYTES:
                self._has_room.clear()
        self._finish(StreamData(closed=True, exit_code=0))

    async def _serve(self, far: socket.socket) -> None:
        with suppress(asyncssh.Error, OSError):  # the client left before it was in, or spoke no SSH
            connection = await asyncssh.run_server(
                far,
                config=None,
                server_factory=lambda: _Server(self._inside),
                server_host_keys=[_host_key()],
                encryption_algs=_CIPHERS,
                compression_algs=None,  # it would hold the agent's loop
                encoding=None,
                line_editor=False,
                max_sessions=None,
                agent_forwarding=False,
                x11_forwarding=False,
                gss_host=None,
                x509_trusted_certs=None,
            )
            try:
                await first_of(connection.wait_closed(), self._until_attempt_ends())
            finally:
                connection.abort()
        await self._inside.close()

    async def _until_attempt_ends(self) -> None:
        while self._running():
            await asyncio.sleep(_LOOK_SECONDS)
        await asyncio.sleep(_LOOK_SECONDS)  # for the sessions' last output and exit codes
        self._finish(StreamData(err=b"The action is no longer running.\r\n", closed=True, exit_code=1))
