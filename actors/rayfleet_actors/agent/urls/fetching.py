"""Downloads from a reader in threads, going on from where a connection broke, until it is cancelled."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Self, TypeVar

import tenacity

from rayfleet.errors import Unavailable
from rayfleet.storage import web
from rayfleet.storage.transfers import Cancelled
from rayfleet_actors.agent.urls.readers import UNKNOWN, HeadAway, Reader, StartOver
from rayfleet_actors.protocol.sources import RemoteFile

PAUSES = (0.5, 2.0, 8.0)  # between tries that bring nothing
LONG_PAUSES = (20.0, 30.0, 60.0)  # after those, for a download that may have taken hours
_HEAD_PATIENCE = 600
_THREADS = 16
_T = TypeVar("_T")

Write = Callable[[int, bytes], None]  # takes an offset in the file; after 0, what was written is void


@dataclass
class _Span:
    position: int
    end: int
    furthest: int


class Fetcher:
    def __init__(self, reader: Reader, cancelled: threading.Event, *, is_long: bool = False) -> None:
        self._reader = reader
        self._pauses = PAUSES + LONG_PAUSES if is_long else PAUSES
        self._cancelled = cancelled
        self._ended = threading.Event()
        self._client = web.new_client()
        self._threads = ThreadPoolExecutor(_THREADS, "fetch")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """End without waiting for a thread that a silent server holds. It checks before it writes again."""
        self._ended.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def run(self, jobs: Iterable[Callable[[], _T]]) -> list[_T]:
        """Do jobs side by side. The first that fails, or a cancellation, raises at once."""
        futures = [self._threads.submit(job) for job in jobs]
        pending = set(futures)
        while pending:
            self.check()
            done, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
        return [future.result() for future in futures]

    def check(self) -> None:
        if self._cancelled.is_set() or self._ended.is_set():
            raise Cancelled("the download was cancelled")

    def files(self) -> tuple[list[RemoteFile], int]:
        return self.run([lambda: self._patiently(lambda: self._reader.files(self._client))])[0]

    def expect(self, files: list[RemoteFile]) -> None:
        self.run([lambda: self._patiently(lambda: self._reader.expect(files))])

    def copy(self, file: RemoteFile, start: int, end: int, write: Write) -> None:
        """Copy a range of a file, or all of one whose size is unknown. Call it inside a job."""
        span = _Span(start, end, furthest=start)
        while not self._patiently(lambda: self._advance(file, span, write)):
            pass

    def _advance(self, file: RemoteFile, span: _Span, write: Write) -> bool:
        """Say whether the span is whole. A break is an error only if this try got no further than others."""
        try:
            for data in self._reader.read(self._client, file, span.position, span.end):
                self.check()
                write(span.position, data)
                span.position += len(data)
            if file.size != UNKNOWN and span.position != span.end:
                raise Unavailable(
                    f"the server sent {span.position:,} bytes where it should end at {span.end:,}"
                )
        except StartOver:
            span.position = 0
            return self._advance(file, span, write)
        except Unavailable:
            if span.position <= span.furthest or span.position >= span.end > 0:
                raise
            span.furthest = span.position
            return False
        return True

    def _patiently(self, step: Callable[[], _T]) -> _T:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, self._pauses)),
            stop=self._has_tried_enough,
            sleep=self._pause,
            before=lambda state: self.check(),
            reraise=True,
        )
        return retrying(step)

    def _pause(self, seconds: float) -> None:
        self._ended.wait(seconds)

    def _has_tried_enough(self, state: tenacity.RetryCallState) -> bool:
        if state.outcome and isinstance(state.outcome.exception(), HeadAway):
            return (state.seconds_since_start or 0) > _HEAD_PATIENCE
        return state.attempt_number > len(self._pauses)
