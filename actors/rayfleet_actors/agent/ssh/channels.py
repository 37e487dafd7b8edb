"""What sessions and forwarded connections have in common."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any, TypeAlias

import asyncssh

from rayfleet_actors.waiting import cancel_all, first_of

Reader: TypeAlias = "asyncssh.SSHReader[bytes]"
Writer: TypeAlias = "asyncssh.SSHWriter[bytes]"
PIECE_BYTES = 2**18
CLIENT_HAS_GONE = (asyncssh.Error, ConnectionError)
_LAST_INPUT_SECONDS = 10.0


async def pieces_from(client: Reader) -> AsyncIterator[bytes]:
    """Yield what the client sends, until it ends its input or goes."""
    with suppress(*CLIENT_HAS_GONE):
        while data := await client.read(PIECE_BYTES):
            yield data


async def send(client: Writer, data: bytes) -> None:
    """Write, and wait while the client's window is full."""
    if data:
        client.write(data)
        await client.drain()


async def both_ways(
    client: Writer, inward: Coroutine[Any, Any, None], outward: Coroutine[Any, Any, None]
) -> None:
    """Run a channel's two directions until it is closed, which `outward` may do itself."""

    async def outward_until_closed() -> None:
        with suppress(*CLIENT_HAS_GONE):
            await outward
        await client.wait_closed()

    feeding = asyncio.create_task(inward)
    try:
        await first_of(outward_until_closed(), client.wait_closed())
        await asyncio.wait([feeding], timeout=_LAST_INPUT_SECONDS)  # sent before the close, so it counts
    finally:
        await cancel_all([feeding])
