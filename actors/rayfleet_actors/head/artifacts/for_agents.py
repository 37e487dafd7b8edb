"""Answers the calls of `Head`, which agents make."""

from collections.abc import Awaitable, Callable

from rayfleet.errors import Unavailable
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.artifacts.library import Library
from rayfleet_actors.head.artifacts.sources import Sources
from rayfleet_actors.protocol.environments import EnvironmentClaim, EnvironmentOffer
from rayfleet_actors.protocol.messages import AttemptKey
from rayfleet_actors.protocol.sources import RemoteFile, SourcePage
from rayfleet_actors.protocol.workers import WorkerStatus, WorkersWish

_Answer = tuple[int, dict[str, str], bytes]
_SetWorkers = Callable[[AttemptKey, WorkersWish], list[WorkerStatus]]


class ForAgents:
    def __init__(self, library: Library, sources: Sources, set_workers: _SetWorkers) -> None:
        self._set_workers = set_workers
        self._library = library
        self._sources = sources
        self.api: Callable[[AttemptKey, str, str, dict[str, str], bytes], Awaitable[_Answer]] | None = None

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

    async def read_small_code(self, digest: str, most_bytes: int) -> bytes | None:
        return await self._library.code.read_small(digest, most_bytes)

    async def claim_environment(self, claim: EnvironmentClaim) -> EnvironmentOffer:
        return self._library.environments.claim(claim)

    async def release_environment(self, claim: EnvironmentClaim, for_all: bool) -> None:
        self._library.environments.release(claim, for_all)

    async def make_room_for_environment(self, size: int) -> None:
        await self._library.collector.make_room_for_environment(size)

    async def offer_environment_objects(self, sizes: dict[str, int]) -> dict[str, str]:
        return await self._library.offer_objects(sizes, absolute=True, is_environment=True)

    async def commit_environment_tree(self, manifest: str) -> None:
        await self._library.commit_tree(manifest, is_environment=True)

    async def keep_environment(self, claim: EnvironmentClaim, tree: str, for_its_type: bool) -> None:
        self._library.environments.keep(claim, tree, for_its_type)

    async def forget_environment(self, tree: str) -> None:
        await self._library.collector.discard_environment(tree)

    async def list_source(self, url: str, keys: dict[str, str], cursor: str | None) -> SourcePage:
        return await self._sources.list_source(url, keys, cursor)

    async def sign_source(self, url: str, keys: dict[str, str], names: list[str]) -> list[str] | None:
        return await self._sources.sign_source(url, keys, names)

    async def read_source(
        self, url: str, keys: dict[str, str], file: RemoteFile, offset: int, size: int
    ) -> bytes:
        return await self._sources.read_source(url, keys, file, offset, size)

    async def relay(
        self, key: AttemptKey, method: str, target: str, headers: dict[str, str], body: bytes
    ) -> _Answer:
        if self.api is None:
            raise Unavailable("The scheduler is starting.")
        return await self.api(key, method, target, headers, body)

    async def set_workers(self, key: AttemptKey, wish: WorkersWish) -> list[WorkerStatus]:
        return self._set_workers(key, wish)

    # The first release's agents call these.

    async def read_code(self, digest: str, offset: int) -> bytes:
        return await self._library.code.read(digest, offset)

    async def read_outputs(self, action: str, offset: int) -> bytes:
        archive = await self._library.archives.of(action)
        return await archive.read(offset) if archive else b""

    async def write_outputs(self, key: AttemptKey, offset: int, data: bytes, last: bool) -> None:
        await self._library.old_uploads.write(key, offset, data, last)
        if last:
            self._library.on_saved(key.action)
