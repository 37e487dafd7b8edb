"""System calls that the deputy makes inside an attempt. native/calls.c is the other end."""

import asyncio
import errno
import os
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Self

from rayfleet_actors.agent.ssh.inside import Inside, Program

BUFFER_BYTES = 2**20  # the most that one call gives or takes
_ARGUMENTS = 5
_REQUEST = struct.Struct(f"=16s{_ARGUMENTS}q8sQ")
_REPLY = struct.Struct("=qQ")


class _Kind(IntEnum):
    NUMBER = 0
    OFFSET_IN_GIVEN = 1
    ANSWER = 2


class Answer:
    """Stands for the argument through which the kernel answers."""


Argument = int | bytes | type[Answer]


class Reply(NamedTuple):
    result: int  # an error is its number, negated
    answer: bytes


def _request(name: str, arguments: Sequence[Argument]) -> bytes:
    values = [0] * _ARGUMENTS
    kinds = bytearray(_ARGUMENTS)
    given = bytearray()
    for index, argument in enumerate(arguments):
        if isinstance(argument, bytes):
            kinds[index] = _Kind.OFFSET_IN_GIVEN
            values[index] = len(given)
            given += argument
            given += bytes(8 - len(given) % 8)  # ends a path, and aligns what follows
        elif isinstance(argument, int):
            values[index] = argument
        else:
            kinds[index] = _Kind.ANSWER
    if len(given) > BUFFER_BYTES:
        raise os_error(errno.ENAMETOOLONG)
    try:
        return _REQUEST.pack(name.encode(), *values, kinds, len(given)) + given
    except struct.error:  # a client's offset or size
        raise os_error(errno.EOVERFLOW) from None


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class SystemCalls:
    def __init__(self, deputy: Program) -> None:
        self._deputy = deputy
        self._turn = asyncio.Lock()
        self._broken: OSError | None = None

    @classmethod
    async def start(cls, inside: Inside) -> Self:
        return cls(await inside.start([inside.deputy, "calls"]))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._broken = os_error(errno.EPIPE)
        await self._deputy.close()

    async def call(self, name: str, *arguments: Argument) -> Reply:
        """Make one call, and raise OSError if it fails."""
        [reply] = await self.call_for_each(name, [arguments])
        if reply.result < 0:
            raise os_error(-reply.result)
        return reply

    async def call_for_each(self, name: str, cases: Sequence[Sequence[Argument]]) -> list[Reply]:
        """Make several calls in one round trip. They must be few enough for their replies to fit a pipe."""
        requests = b"".join(_request(name, arguments) for arguments in cases)
        async with self._turn:
            if self._broken:
                raise self._broken
            try:
                await self._deputy.write(requests)
                return [await self._reply() for _ in cases]
            except OSError as error:
                self._broken = error
                raise

    async def _reply(self) -> Reply:
        result, size = _REPLY.unpack(await self._deputy.read_exactly(_REPLY.size))
        if size > BUFFER_BYTES:  # the action can write to the deputy's output too
            raise os_error(errno.EPROTO)
        return Reply(result, await self._deputy.read_exactly(size))
