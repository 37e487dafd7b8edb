"""Answers the calls of `Head`, which agents make."""

from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.artifacts.library import Library
from rayfleet_actors.protocol.messages import AttemptKey


class ForAgents:
    def __init__(self, library: Library) -> None:
        self._library = library

    def has_code(self, digest: str) -> bool:
        return self._library.has_code(digest)

    async def find_tree(self, tree: str) -> str | None:
        return await self._library.find_tree(tree)

    async def offer_objects(self, sizes: dict[str, int]) -> dict[str, str]:
        return await self._library.offer_objects(sizes, absolute=True)

    async def locate_objects(self, objects: list[str]) -> dict[str, str]:
        return await self._library.locate_objects(objects, absolute=True)

    async def commit_tree(self, manifest: str) -> None:
        await self._library.commit_tree(manifest)

    async def save_snapshot(self, key: AttemptKey, snapshot: Snapshot) -> None:
        await self._library.save_snapshot(key, snapshot)

    async def read_code(self, digest: str, offset: int) -> bytes:
        return await self._library.code.read(digest, offset)

    async def read_outputs(self, action: str, offset: int) -> bytes:
        archive = await self._library.archives.of(action)
        return await archive.read(offset) if archive else b""

    async def write_outputs(self, key: AttemptKey, offset: int, data: bytes, last: bool) -> None:
        await self._library.old_uploads.write(key, offset, data, last)
        if last:
            self._library.on_saved(key.action)
