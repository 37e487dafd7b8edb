"""Keeps the pauses of Python's garbage collector short, however much the scheduler holds in memory."""

import gc
import time

_WHOLE_COLLECTION_SECONDS = 3600
_OLDEST_GENERATION = 2


class _Freezer:
    """Sets aside what survives a full collection, so that the next one scans only what is newer.

    What is set aside is still freed by its reference count. Only a cycle among it must wait for the next
    whole collection.
    """

    def __init__(self) -> None:
        self._whole_at = time.monotonic()

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] != _OLDEST_GENERATION:
            return
        if phase == "stop":
            gc.freeze()
        elif time.monotonic() - self._whole_at > _WHOLE_COLLECTION_SECONDS:
            self._whole_at = time.monotonic()
            gc.unfreeze()


def keep_collections_short() -> None:
    """Call it once the scheduler has loaded. It affects the whole process."""
    gc.freeze()
    gc.callbacks.append(_Freezer())
