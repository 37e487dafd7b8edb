"""Listening sockets, whose connections end when their peer has vanished or has stopped reading."""

import asyncio
import itertools
import socket
from collections.abc import Callable

STALL_SECONDS = 60
_BACKLOG = 4096
_ACCEPTS_IN_A_TURN = 16
_PAUSE_AFTER_FAILED_ACCEPT = 0.1
# A peer whose machine vanishes sends no FIN. These notice within a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}


def listening(host: str, port: int) -> socket.socket:
    """Make a listening socket, or raise OSError. The connections that it accepts inherit its options."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setblocking(False)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    keep_alive(listener)
    # Only the kernel knows whether a peer still takes what was sent, also once we have closed our side.
    _set_tcp_option(listener, "TCP_USER_TIMEOUT", int(STALL_SECONDS * 1000))
    return listener


def keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        _set_tcp_option(connection, name, value)


def _set_tcp_option(connection: socket.socket, name: str, value: int) -> None:
    if hasattr(socket, name):  # macOS, where a local cluster may run, lacks some
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def accept_forever(listener: socket.socket, take: Callable[[socket.socket, str], object]) -> None:
    """Give each of a port's connections to `take`, with its peer's address."""
    for count in itertools.count():
        try:
            connection, peer = listener.accept()
        except BlockingIOError:
            await until_readable(listener)
        except OSError:  # such as for want of descriptors
            await asyncio.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
        else:
            connection.setblocking(False)
            take(connection, peer[0])
            if count % _ACCEPTS_IN_A_TURN == 0:
                await asyncio.sleep(0)


async def until_readable(source: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    descriptor = source.fileno()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
