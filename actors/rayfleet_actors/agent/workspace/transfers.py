"""Lets the storage engine's blocking threads call the head, which answers on the agent's loop."""

import asyncio
import hashlib
import os
import tempfile
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import IO, TypeVar

import tenacity

from rayfleet.errors import StoreError, Unavailable
from rayfleet.storage.repository import Repository
from rayfleet.storage.signed import SignedRepository
from rayfleet.storage.transfers import Cancelled
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.workspace.archives import in_thread, pack, unpack
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.protocol.messages import CHUNK_BYTES, AttemptKey, Head

_STORE_TRIES = 8
_PATIENCE = 120.0  # with a bucket, a file server or a store that fails while the scheduler answers
_GLANCE_SECONDS = 0.1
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


async def transfer(
    head: Head, work: Callable[[Repository, threading.Event], _T], *, patience: float | None = None
) -> _T:
    """Do work with the fleet's repository, as `on_own_thread` does.

    A scheduler that is away is waited for: for ever, or for `patience` seconds at each call.
    """
    loop = asyncio.get_running_loop()

    def with_repository(cancelled: threading.Event) -> _T:
        desk = _Desk(head, loop, cancelled, waits_for_scheduler=patience is None)
        seconds = _PATIENCE if patience is None else patience
        with SignedRepository(desk, patience=seconds, cancelled=cancelled.is_set) as repository:
            return work(repository, cancelled)

    return await on_own_thread(with_repository)


class _Desk:
    """Implements `repository.Desk`, for any thread but the loop's."""

    def __init__(
        self,
        head: Head,
        loop: asyncio.AbstractEventLoop,
        cancelled: threading.Event,
        waits_for_scheduler: bool,
    ) -> None:
        self._head = head
        self._loop = loop
        self._cancelled = cancelled
        self._waits_for_scheduler = waits_for_scheduler

    def find_tree(self, tree: str) -> str | None:
        return self._ask(partial(self._head.find_tree, tree))

    def offer_objects(self, sizes: Mapping[str, int]) -> dict[str, str]:
        return self._ask(partial(self._head.offer_objects, dict(sizes)))

    def locate_objects(self, objects: Sequence[str]) -> dict[str, str]:
        return self._ask(partial(self._head.locate_objects, list(objects)))

    def commit_tree(self, manifest: str) -> None:
        self._ask(partial(self._head.commit_tree, manifest))

    def _ask(self, call: Callable[[], Awaitable[_T]]) -> _T:
        asking = patiently(call, None if self._waits_for_scheduler else 0)
        answer = asyncio.run_coroutine_threadsafe(asking, self._loop)
        while not self._cancelled.is_set():
            if wait([answer], _GLANCE_SECONDS).done:
                return answer.result()
        answer.cancel()
        raise Cancelled("The transfer was cancelled.")


async def patiently(call: Callable[[], Awaitable[_T]], seconds: float | None) -> _T:
    """Repeat a call while the scheduler is away, for so long or for ever."""

    async def once() -> _T:  # tenacity awaits only what is declared async
        return await call()

    retrying = tenacity.AsyncRetrying(
        # A head whose disk is full stays so, and waiting for ever would keep this node rented.
        retry=tenacity.retry_if_exception_type(Unavailable)
        & tenacity.retry_if_not_exception_type(StoreError),
        wait=tenacity.wait_exponential(multiplier=0.1, max=5),
        stop=tenacity.stop_never if seconds is None else tenacity.stop_after_delay(seconds),
        reraise=True,
    )
    return await retrying(once)


async def _patiently(call: Callable[[], Awaitable[_T]]) -> _T:
    """Repeat a call for as long as the head is unavailable, but only a few times if its store refuses."""
    refusals = 0

    def is_refused_for_good(state: tenacity.RetryCallState) -> bool:
        # A head whose disk is full stays so, and waiting for ever would keep this node rented.
        nonlocal refusals
        assert state.outcome
        if isinstance(state.outcome.exception(), StoreError):
            refusals += 1
        return refusals == _STORE_TRIES

    async def once() -> _T:  # tenacity awaits only what is declared async
        return await call()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        wait=tenacity.wait_exponential(multiplier=0.1, max=5),
        stop=is_refused_for_good,
        reraise=True,
    )
    return await retrying(once)


async def _download(read: Callable[[int], Awaitable[bytes]], file: IO[bytes]) -> int:
    size = 0
    while part := await _patiently(partial(read, size)):
        size += await asyncio.to_thread(file.write, part)
    return size


async def fetch_code(head: Head, cache: Cache, code: str, folder: str) -> None:
    async def fill(entry: str) -> None:
        with open(f"{entry}/archive", "w+b") as file:
            await _download(partial(head.read_code, code), file)

    async with cache.entry(f"code-{hashlib.sha256(code.encode()).hexdigest()[:32]}", fill) as entry:
        with open(f"{entry}/archive", "rb") as file:
            try:
                await in_thread(partial(unpack, file, folder))
            except LaunchFailed:
                cache.discard(entry)
                raise


async def restore_outputs(head: Head, action: str, folder: str) -> None:
    with tempfile.TemporaryFile(dir=os.path.dirname(folder)) as file:
        if await _download(partial(head.read_outputs, action), file):
            await in_thread(partial(unpack, file, folder, own=True))


def has_outputs(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except (FileNotFoundError, NotADirectoryError):
        return False


class _Upload:
    """Sends the parts of one tar to the head, from a thread."""

    def __init__(
        self, head: Head, key: AttemptKey, loop: asyncio.AbstractEventLoop, cancelled: threading.Event
    ) -> None:
        self._head = head
        self._key = key
        self._loop = loop
        self._cancelled = cancelled
        self._offset = 0
        self._failed = False

    def send(self, data: bytes, last: bool = False) -> None:
        if self._failed:  # tarfile writes again as it closes
            return
        writing = self._head.write_outputs(self._key, self._offset, data, last)
        error = self._wait_for(asyncio.run_coroutine_threadsafe(writing, self._loop))
        if error:
            self._failed = True
            raise error
        self._offset += len(data)

    def _wait_for(self, call: Future[None]) -> BaseException | None:
        done = threading.Event()
        call.add_done_callback(lambda _: done.set())
        while not done.wait(0.2):
            if self._cancelled.is_set():
                break
        if call.cancel() or self._cancelled.is_set():
            return InterruptedError()
        return call.exception()


async def save_outputs(head: Head, key: AttemptKey, folder: str) -> list[str]:
    """Send a folder to the head as an attempt's outputs. Returns the names that could not be read."""
    loop = asyncio.get_running_loop()

    def upload(cancelled: threading.Event) -> list[str]:
        send = _Upload(head, key, loop, cancelled).send
        rest, unreadable = pack(folder, send, CHUNK_BYTES)
        send(rest, last=True)
        return unreadable

    return await _patiently(partial(in_thread, upload))
