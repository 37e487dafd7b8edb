"""Tells a caller who has asked for it how an upload or a download is going."""

import threading
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from rayfleet.specs.units import format_bytes

_SECONDS_BETWEEN_REPORTS = 0.5


class TransferProgress(NamedTuple):
    doing: Literal["Reading", "Sending", "Fetching"]
    what: str
    done: int  # bytes of the files that are dealt with, whether or not they had to travel
    total: int

    def __str__(self) -> str:
        return f"{self.doing} {self.what}: {format_bytes(self.done)} of {format_bytes(self.total)}"


OnTransfer = Callable[[TransferProgress], object]


class Meter:
    """Adds up the parts of one transfer. It reports the start, the end, and twice a second in between."""

    def __init__(self, start: TransferProgress, listener: OnTransfer | None) -> None:
        self._progress = start
        self._listener = listener
        self._parts: dict[object, int] = {}
        self._lock = threading.Lock()
        self._report()

    def note(self, part: object, done: int) -> None:
        """Take in how many bytes of one part are done. Any thread may call it."""
        with self._lock:
            added = done - self._parts.get(part, 0)
            self._parts[part] = done
            self._progress = self._progress._replace(done=self._progress.done + added)
            is_due = time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS
            if added and (is_due or self._progress.done == self._progress.total):
                self._report()

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        if self._listener:
            self._listener(self._progress)
