"""Connections that -L and -D ask for. The deputy makes them, so `localhost` is the attempt's own."""

import asyncio
import errno
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import asyncssh

from rayfleet.errors import FleetError
from rayfleet_actors.agent.ssh.calls import os_error
from rayfleet_actors.agent.ssh.channels import PIECE_BYTES, Reader, Writer, both_ways, pieces_from, send
from rayfleet_actors.agent.ssh.inside import Inside, Program

_S = TypeVar("_S")
_NUMBER = struct.Struct("=I")  # a frame's length, or an error
_CONNECT_SECONDS = 30.0
_LONGEST_SOCKET_PATH = 107


def _frame(data: bytes) -> bytes:
    return _NUMBER.pack(len(data)) + data


async def _number_from(deputy: Program) -> int:
    number: int = _NUMBER.unpack(await deputy.read_exactly(_NUMBER.size))[0]
    return number


def _address(host: str, port: int) -> bytes:
    """Pack a numeric address as the kernel takes it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    start = struct.pack("=H", family) + struct.pack("!H", port)
    packed = socket.inet_pton(family, host.partition("%")[0])
    return start + (bytes(4) + packed + bytes(4) if family == socket.AF_INET6 else packed + bytes(8))


async def addresses_of_port(host: str, port: int) -> list[bytes]:
    """Look a host up on the node, as the deputy has no resolver."""
    if not 0 < port < 2**16:
        raise OSError(errno.EINVAL, "a port is a number from 1 to 65535")
    if host.lower() == "localhost":
        return [_address("127.0.0.1", port), _address("::1", port)]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except ValueError:
        raise OSError(errno.EINVAL, "that is not a host's name") from None
    return [_address(str(each[4][0]), port) for each in found]


async def addresses_of_socket(path: str) -> list[bytes]:
    name = os.fsencode(path)
    if len(name) > _LONGEST_SOCKET_PATH:
        raise os_error(errno.ENAMETOOLONG)
    return [struct.pack("=H", socket.AF_UNIX) + name]


async def open_forward(
    inside: Inside,
    addresses: Awaitable[list[bytes]],
    session_of: Callable[[Callable[[Reader, Writer], None]], _S],
) -> _S:
    """Connect to the first address that answers, and only then give the channel's session."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            deputy = await _connect(inside, await addresses)
    except (FleetError, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error) or os.strerror(errno.ETIMEDOUT)
        raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, cause) from None
    return session_of(lambda reader, writer: inside.spawn(_carry(deputy, reader, writer)))


async def _connect(inside: Inside, addresses: list[bytes]) -> Program:
    deputy = await inside.start([inside.deputy, "forward"])
    try:
        errors = []
        for address in addresses:
            await deputy.write(_frame(address))
            if not (error := await _number_from(deputy)):
                return deputy
            errors.append(error)
        raise os_error(errors[0])
    except BaseException:
        await deputy.close()
        raise


async def _carry(deputy: Program, reader: Reader, writer: Writer) -> None:
    """Pass bytes on until both sides have ended theirs. Either may go on after the other has."""
    peer_has_ended = asyncio.Event()

    async def outward() -> None:
        with suppress(FleetError, OSError):  # the deputy has been ended, or the client has gone
            while 0 < (size := await _number_from(deputy)) <= PIECE_BYTES:
                await send(writer, await deputy.read_exactly(size))
        writer.write_eof()
        peer_has_ended.set()

    async def inward() -> None:
        async for data in pieces_from(reader):
            await deputy.write(_frame(data))
        await deputy.write(_frame(b""))
        await peer_has_ended.wait()
        await deputy.write(b"")
        while not (await deputy.read()).closed:  # it ends once it has passed everything on
            pass
        writer.close()

    async with deputy:
        await both_ways(writer, inward(), outward())
