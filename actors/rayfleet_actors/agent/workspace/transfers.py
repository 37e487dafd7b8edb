"""Code and outputs, to and from the head. A scheduler that is restarting is waited for."""

import asyncio
import hashlib
import os
import tempfile
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import IO, TypeVar

from rayfleet.errors import StoreError, Unavailable
from rayfleet_actors.agent.launchers.launcher import LaunchFailed
from rayfleet_actors.agent.workspace.archives import in_thread, pack, unpack
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.protocol.messages import CHUNK_BYTES, AttemptKey, Head

_STORE_TRIES = 8
_T = TypeVar("_T")


async def _patiently(call: Callable[[], Awaitable[_T]]) -> _T:
    pause, refusals = 0.05, 0
    while True:
        try:
            return await call()
        except Unavailable as error:
            # A head whose disk is full stays so, and waiting for ever would keep this node rented.
            if isinstance(error, StoreError) and (refusals := refusals + 1) == _STORE_TRIES:
                raise
        await asyncio.sleep(pause := min(pause * 2, 5))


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


async def save_outputs(head: Head, key: AttemptKey, folder: str) -> list[str]:
    """Returns the names that could not be read."""
    loop = asyncio.get_running_loop()

    def upload(cancelled: threading.Event) -> list[str]:
        offset, failure = 0, list[BaseException]()

        def send(data: bytes, last: bool = False) -> None:
            nonlocal offset
            if failure:  # tarfile writes again as it closes
                return
            call = asyncio.run_coroutine_threadsafe(head.write_outputs(key, offset, data, last), loop)
            done = threading.Event()
            call.add_done_callback(lambda _: done.set())
            while not done.wait(0.2) and not cancelled.is_set():
                pass
            if error := InterruptedError() if call.cancel() or cancelled.is_set() else call.exception():
                failure.append(error)
                raise error
            offset += len(data)

        rest, unreadable = pack(folder, send, CHUNK_BYTES)
        send(rest, last=True)
        return unreadable

    return await _patiently(lambda: in_thread(upload))
