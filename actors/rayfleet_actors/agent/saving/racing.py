"""Waiting for whichever of two things comes first."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


async def first_of(work: Coroutine[Any, Any, _T], interruption: Coroutine[Any, Any, _T]) -> _T:
    """Give the result of the work, unless it is interrupted. Neither is left running."""
    tasks = [asyncio.create_task(work), asyncio.create_task(interruption)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return next(task for task in tasks if not task.cancelled()).result()
