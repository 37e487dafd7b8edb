"""Fetches a folder of code that was uploaded to the head, once for each node."""

import hashlib
import threading
from functools import partial
from pathlib import Path

from rayfleet.storage.repository import Source
from rayfleet.storage.transfers import Cancelled
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace.archives import unpack
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.agent.workspace.transfers import patiently, transfer
from rayfleet_actors.protocol.messages import Head

PART_BYTES = 16 * 2**20
_SMALL_SHARE = 64  # of a part, which makes 256 KiB


async def fetch_code(head: Head, cache: Cache, code: str, folder: str) -> None:
    async def fill(entry: str) -> None:
        name = code.removeprefix("sha256:")
        # A transfer takes several calls and a connection, which is most of the time that small code needs.
        small = await patiently(partial(head.read_small_code, code, PART_BYTES // _SMALL_SHARE), None)
        if small is None:
            await transfer(head, partial(_download, name, f"{entry}/archive"))
        else:
            _check(name, hashlib.sha256(small).hexdigest())
            Path(entry, "archive").write_bytes(small)

    async with cache.entry(f"code-{hashlib.sha256(code.encode()).hexdigest()[:32]}", fill) as entry:
        with open(f"{entry}/archive", "rb") as file:
            try:
                await on_own_thread(partial(unpack, file, folder))
            except LaunchFailed:
                cache.discard(entry)
                raise


def _download(name: str, path: str, source: Source, cancelled: threading.Event) -> None:
    """Fetch an object of unknown size in parts. One byte more than a part tells whether another follows."""
    digest = hashlib.sha256()
    with open(path, "wb") as file:
        has_more = True
        while has_more:
            if cancelled.is_set():
                raise Cancelled("The transfer was cancelled.")
            data = source.get(name, file.tell(), PART_BYTES + 1)
            has_more = len(data) > PART_BYTES
            digest.update(data[:PART_BYTES])
            file.write(data[:PART_BYTES])
    _check(name, digest.hexdigest())


def _check(name: str, digest: str) -> None:
    if digest != name:
        raise LaunchFailed("its stored copy is damaged; check the fleet's storage")
