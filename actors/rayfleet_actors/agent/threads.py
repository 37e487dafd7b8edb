"""Runs the agent's long blocking work."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")


async def on_own_thread(work: Callable[[threading.Event], _T]) -> _T:
    """Do long work without taking one of the few threads that sampling needs.

    If cancelled, this sets the work's event and waits for it, so that nothing is written afterwards.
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
            await future
        raise
