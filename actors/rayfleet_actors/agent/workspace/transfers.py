"""Code and outputs, to and from the head. A scheduler that is restarting is waited for."""

import asyncio
import hashlib
import os
import tempfile
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import IO, TypeVar

import tenacity

from rayfleet.errors import StoreError, Unavailable
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.workspace.archives import in_thread, pack, unpack
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.protocol.messages import CHUNK_BYTES, AttemptKey, Head

_STORE_TRIES = 8
_T = TypeVar("_T")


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
