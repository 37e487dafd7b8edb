"""Keeps the pauses of Python's garbage collector short, however much the scheduler holds in memory.

What survives two collections is frozen, so that no later one scans it. A frozen object is still freed by its
reference count. Only a cycle among them must wait for the next whole collection.
"""

import asyncio
import gc

_WHOLE_COLLECTION_SECONDS = 600


def keep_collections_short() -> None:
    """Call it on the scheduler's loop, once the scheduler has loaded. It affects the whole process."""
    gc.freeze()
    gc.callbacks.append(_freeze_survivors)
    asyncio.get_running_loop().call_later(_WHOLE_COLLECTION_SECONDS, _collect_all)


def _freeze_survivors(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] > 0:
        gc.freeze()


def _collect_all() -> None:
    gc.unfreeze()
    gc.collect()
    asyncio.get_running_loop().call_later(_WHOLE_COLLECTION_SECONDS, _collect_all)
