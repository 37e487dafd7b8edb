"""Runs the agent's long blocking work."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

CANCEL_SECONDS = 120.0
_T = TypeVar("_T")


async def on_own_thread(work: Callable[[threading.Event], _T]) -> _T:
    """Do long work without taking one of the few threads that sampling needs.

    If cancelled, this sets the work's event and waits for it, so that nothing is written afterwards. Work
    that a hung disk holds is left behind after a while.
    """
    cancelled = threading.Event()
    thread = ThreadPoolExecutor(1, "transfer")
    future = asyncio.wrap_future(thread.submit(work, cancelled))
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancelled.set()
        with suppress(Exception):
            async with asyncio.timeout(CANCEL_SECONDS):
                await future
        raise
