"""Folders that are filled once per content and node: uploaded code, environments and Pythons."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from rayfleet_actors.agent.workspace.workspaces import remove


class Cache:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._users: Counter[str] = Counter()
        os.makedirs(folder, mode=0o700, exist_ok=True)

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def has(self, name: str) -> bool:
        """Say whether an entry, given by its name or its path, is whole."""
        return os.path.exists(os.path.join(self._folder, name, ".complete"))

    @asynccontextmanager
    async def entry(
        self, name: str, fill: Callable[[str], Awaitable[None]] | None = None
    ) -> AsyncIterator[str]:
        """Lend a folder, after filling it if need be."""
        path = f"{self._folder}/{name}"
        self._users[path] += 1
        try:
            async with self.lock(path):
                if not os.path.exists(f"{path}/.complete"):
                    await remove(path)
                    os.mkdir(path)
                    try:
                        if fill:
                            await fill(path)
                    except BaseException:
                        with suppress(OSError):
                            os.utime(path, (0, 0))  # so that the next tidying removes what there is
                        raise
                    Path(path, ".complete").touch()
                os.utime(path)
            yield path
        finally:
            self._users -= Counter([path])

    def discard(self, path: str) -> None:
        Path(path, ".complete").unlink(missing_ok=True)

    def last_uses(self) -> dict[str, float]:
        with os.scandir(self._folder) as entries:
            return {entry.path: entry.stat().st_mtime for entry in entries}

    async def evict(self, path: str, in_use: Callable[[], set[str]]) -> None:
        if path not in self._users and path not in in_use():
            async with self.lock(path):
                with suppress(OSError):
                    self.discard(path)
                await remove(path)
