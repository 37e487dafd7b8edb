"""Tells a frozen actor, which Ray takes for a live one, from one that is starting or restarting."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from rayfleet.errors import Unavailable
from rayfleet_actors.ray import _ray

_T = TypeVar("_T")
_PAUSE_SECONDS = 0.5


class Frozen(Unavailable):
    """One and the same process of an actor has not answered in time."""


async def unless_frozen(actor: Any, ask: Callable[[], Awaitable[_T]], seconds: float) -> _T:
    """Give the actor's answer. One that is still starting may only be slow, and has no deadline here."""
    process = await asyncio.to_thread(_ray.process_of, actor)
    if process is None:
        return await ask()
    try:
        async with asyncio.timeout(seconds):
            return await _keep_asking(actor, process, ask)
    except TimeoutError:
        raise Frozen(f"It has not answered for {seconds:g} s.") from None


async def _keep_asking(actor: Any, process: tuple[str, int], ask: Callable[[], Awaitable[_T]]) -> _T:
    """A call to a process that has been frozen for a while fails at once, as gRPC has given it up."""
    while True:
        try:
            return await ask()
        except Unavailable:
            if await asyncio.to_thread(_ray.process_of, actor) != process:
                raise
        await asyncio.sleep(_PAUSE_SECONDS)
