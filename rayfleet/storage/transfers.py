"""What uploads and downloads share: their threads, their progress and their cancellation."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rayfleet.errors import FleetError
from rayfleet.storage.platforms import join_interruptibly

_THREADS = 6  # each holds about one piece in memory
_MOST_IN_BATCH = 500
_Job = TypeVar("_Job")


class Cancelled(FleetError):
    """The caller asked a transfer to stop. What it had finished need not travel again."""


class Progress(NamedTuple):
    done: int  # bytes of the files that are dealt with, whether or not they had to travel
    total: int
    moved: int  # bytes that did travel


OnProgress = Callable[[Progress], None]
IsCancelled = Callable[[], bool]


class Transfer:
    """One upload or download. Its callbacks run on any thread, and `progress` on one at a time."""

    def __init__(self, total: int, progress: OnProgress | None, cancelled: IsCancelled | None) -> None:
        self.progress = Progress(0, total, 0)
        self._on_progress = progress
        self._cancelled = cancelled
        self._lock = threading.Lock()

    def advance(self, done: int, moved: int = 0) -> None:
        with self._lock:
            before = self.progress
            self.progress = Progress(
                min(before.done + done, before.total), before.total, before.moved + moved
            )
            if self._on_progress:
                self._on_progress(self.progress)

    def finish(self) -> None:
        self.advance(self.progress.total - self.progress.done)

    def stop_if_cancelled(self) -> None:
        if self._cancelled and self._cancelled():
            raise Cancelled("The transfer was cancelled.")

    def in_parallel(self, work: Callable[[_Job], None], jobs: Sequence[_Job]) -> None:
        """Do the jobs, in their order. After a failure no more begin, and the first one is raised."""
        waiting = list(reversed(jobs))
        failures: list[BaseException] = []

        def take_jobs() -> None:
            while not failures:
                try:
                    job = waiting.pop()
                except IndexError:
                    return
                try:
                    self.stop_if_cancelled()
                    work(job)
                except BaseException as failure:
                    failures.append(failure)

        # An executor's threads would keep a program that was interrupted from exiting.
        count = min(_THREADS, len(jobs))
        threads = [threading.Thread(target=take_jobs, name="transfer", daemon=True) for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                join_interruptibly(thread)
        except BaseException as interruption:
            failures.append(interruption)
            raise
        if failures:
            raise failures[0]


def in_batches(jobs: Iterable[_Job], size_of: Callable[[_Job], int], most_bytes: int) -> Iterator[list[_Job]]:
    """Group neighbours, so that a thread takes many small jobs at once."""
    batch: list[_Job] = []
    held = 0
    for job in jobs:
        size = size_of(job)
        if batch and (held + size > most_bytes or len(batch) == _MOST_IN_BATCH):
            yield batch
            batch = []
            held = 0
        batch.append(job)
        held += size
    if batch:
        yield batch
