"""Ways to wait that never swallow a cancellation."""

import asyncio
import time
from collections.abc import Collection, Coroutine, Generator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_T = TypeVar("_T")
_SHORTEST_TURN = 0.0005  # seconds
_LONGEST_TURN = 0.005
_next_turn: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


async def happened(event: asyncio.Event, within: float | None) -> bool:
    # Not asyncio.wait_for, which in Python 3.11 swallows a cancellation that comes with the event.
    try:
        async with asyncio.timeout(within):
            return await event.wait()
    except TimeoutError:
        return False


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel these tasks, and wait until each has ended, whatever it raises."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*works: Coroutine[Any, Any, _T]) -> _T:
    """Give the result or the error of the work that ends first. None is left running.

    Not asyncio.TaskGroup, which before Python 3.13 swallows a cancellation that comes with an error.
    """
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
    return next((task for task in tasks if not task.cancelled()), tasks[0]).result()


async def in_turns(steps: Generator[None, None, _T]) -> _T:
    """Do long work in the short steps that it is made of, and let the loop serve others in between.

    After its first turn it queues with all other long work, so that together they take one turn at a time.
    """
    queue = _next_turn.setdefault(asyncio.get_running_loop(), asyncio.Lock())
    try:
        _take_turn(steps, _SHORTEST_TURN)
        while True:
            async with queue:
                paused_at = time.thread_time()
                await asyncio.sleep(0)
                # On a busy loop the turns grow with what the others take, or the work would never end.
                share = (time.thread_time() - paused_at) / 2
                _take_turn(steps, min(max(share, _SHORTEST_TURN), _LONGEST_TURN))
    except StopIteration as end:
        result: _T = end.value
        return result


def _take_turn(steps: Generator[None, None, object], seconds: float) -> None:
    ends_at = time.perf_counter() + seconds
    next(steps)
    while time.perf_counter() < ends_at:
        next(steps)
