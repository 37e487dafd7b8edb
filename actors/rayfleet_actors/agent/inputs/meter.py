"""Shows a transfer's progress as an attempt's reason."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from rayfleet.specs.units import format_bytes
from rayfleet_actors.agent.launchers.launcher import Job

SAY_SECONDS = 1.0


@asynccontextmanager
async def showing_progress(job: Job, what: str, read: Callable[[], tuple[int, int]]) -> AsyncIterator[None]:
    """Say what the start is doing, and then once a second how many of how many bytes are done."""

    async def tell() -> None:
        while True:
            await asyncio.sleep(SAY_SECONDS)
            done, total = read()
            job.say(f"{what}: {format_bytes(done)} of {format_bytes(total)}")

    job.say(what)
    telling = asyncio.create_task(tell())
    try:
        yield
    finally:
        telling.cancel()
