"""The executor that users hold. Its pool does the work, and outlives it until the last call has ended."""

import itertools
import operator
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from rayfleet.client.action import Action
from rayfleet.client.functions.calls import Call
from rayfleet.client.functions.launching import Launcher
from rayfleet.client.functions.packing import Packer
from rayfleet.client.functions.pool import Pool
from rayfleet.client.functions.remote.wire import Part
from rayfleet.client.session import Deadline, Session
from rayfleet.client.transfers import OnTransfer
from rayfleet.errors import InvalidInput

P = ParamSpec("P")
T = TypeVar("T")
DEFAULT_WORKERS = 4
MOST_WORKERS = 256
_STOPPING_SECONDS = 5  # after Ctrl-C; a worker that has not heard by then lapses by itself
_JOIN_SECONDS = 0.5  # on Windows, Ctrl-C does not interrupt a wait for a thread

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class FleetExecutor(Executor):
    """Runs functions on workers, which are actions. `Fleet.executor` makes it."""

    def __init__(
        self,
        session: Session,
        fields: Mapping[str, Any],
        max_workers: int | None,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        idle: object,
        progress: OnTransfer | None,
    ) -> None:
        self._max_workers = _checked_workers(max_workers)  # Dask and others read it under this name
        idle_seconds = _checked_idle(idle)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._session = session
        self._packer = Packer(initializer, tuple(initargs))
        launcher = Launcher(session, fields, progress)
        self._name = launcher.name
        self._pool = Pool(session, launcher, self._packer, self._max_workers, idle_seconds)
        _pools.add(self._pool)
        weakref.finalize(self, self._pool.close)

    @property
    def workers(self) -> list[Action]:
        """The actions that it has started so far, ended ones included."""
        return [Action(self._session, id) for id in self._pool.submitted.copy()]

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue a call, with its arguments as they are now. It can be cancelled while it runs, too."""
        return self._queue((fn, args, kwargs))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """As the standard library's. `fn` is pickled once, and sent once to each worker."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        self._pool.check_open()
        end = None if timeout is None else time.monotonic() + timeout
        later = self._chunk_calls(fn, zip(*iterables, strict=False), chunksize)
        calls: deque[Call] = deque()
        try:
            calls.extend(itertools.islice(later, buffersize))
        except KeyboardInterrupt:
            _cancel(calls)
            raise
        return _results(calls, later, end)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As the standard library's. Ctrl-C during the wait cancels every call, and stops the workers."""
        self._pool.close(withdraw=cancel_futures)
        if wait:
            _wait_for(self._pool)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            _abort(self._pool)
        else:
            self.shutdown()

    def __repr__(self) -> str:
        return f"FleetExecutor({self._name!r})"

    def _queue(self, value: object, function: Sequence[Part] | None = None) -> Call:
        self._pool.check_open()
        try:
            call = Call(self._packer.pack(value), function)
        except Exception as error:
            return _failed(error)
        self._pool.add(call)
        return call

    def _chunk_calls(self, fn: object, arguments: Iterator[tuple[Any, ...]], size: int) -> Iterator[Call]:
        try:
            function = self._packer.pack(fn)
        except Exception as error:
            yield _failed(error)
            return
        while chunk := list(itertools.islice(arguments, size)):
            yield self._queue(chunk, function)


def _failed(error: Exception) -> Call:
    """Report what cannot be pickled through the future, as a process pool does."""
    call = Call(())
    call.fail(error)
    return call


def _results(calls: deque[Call], later: Iterator[Call], end: float | None) -> Iterator[Any]:
    try:
        while calls:
            results = calls[0].result(None if end is None else end - time.monotonic())
            calls.popleft()
            calls.extend(itertools.islice(later, 1))
            results.reverse()
            while results:  # so that none is kept once it has been given
                yield results.pop()
    except KeyboardInterrupt:
        _cancel(calls)
        raise
    finally:
        for call in reversed(calls):
            call.withdraw()


def _cancel(calls: deque[Call]) -> None:
    for call in reversed(calls):  # or a worker would start the next as soon as its own has been cancelled
        call.cancel()


def _checked_workers(given: Any) -> int:
    if given is None:
        return DEFAULT_WORKERS
    if not hasattr(given, "__index__") or not 1 <= operator.index(given) <= MOST_WORKERS:
        raise InvalidInput(f"max_workers: must be a whole number from 1 to {MOST_WORKERS}, not {given!r:.40}")
    return operator.index(given)


def _checked_idle(given: object) -> float:
    try:
        return Deadline(given).seconds
    except InvalidInput as error:
        raise InvalidInput(f"idle: {error}") from None


def _wait_for(pool: Pool) -> None:
    try:
        while not pool.has_ended.wait(_JOIN_SECONDS):
            if threading.current_thread() is pool.thread:
                raise RuntimeError("A future's callback cannot wait for the shutdown; give wait=False.")
    except KeyboardInterrupt:
        _abort(pool)
        raise


def _abort(pool: Pool) -> None:
    pool.abort()
    pool.has_ended.wait(_STOPPING_SECONDS)


def _finish_at_exit() -> None:
    """Wait for the calls that are left, as the standard library does, unless Ctrl-C has ended the program."""
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    pools = [pool for pool in _pools if pool.thread.is_alive()]  # in a forked child, none is
    for pool in pools:
        pool.close()
    for pool in pools:
        if is_interrupted:
            _abort(pool)
        else:
            _wait_for(pool)


# As concurrent.futures does: by the time of `atexit`, no thread can be started, and Ray has left.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
