"""Makes a tree of an uploaded manifest, once that is checked and every object is seen to be there."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from rayfleet.errors import Conflict, InvalidInput, LimitExceeded
from rayfleet.storage.manifests import MOST_MANIFEST_BYTES, Summary, read_summary
from rayfleet_actors.head.artifacts.collector import Collector, go_through
from rayfleet_actors.head.artifacts.inventory import Inventory, batches
from rayfleet_actors.head.artifacts.storeroom import Storeroom

_READ_AT_ONCE = 2  # manifests, as each takes memory and the interpreter


class Commits:
    def __init__(self, inventory: Inventory, storeroom: Storeroom, collector: Collector) -> None:
        self._inventory = inventory
        self._storeroom = storeroom
        self._collector = collector
        self._reading = asyncio.Semaphore(_READ_AT_ONCE)

    async def commit(self, manifest: str, is_environment: bool) -> None:
        async with self.verified(manifest) as summary:
            await go_through(self._inventory.commit(manifest, summary, is_environment))

    @asynccontextmanager
    async def verified(self, manifest: str) -> AsyncIterator[Summary]:
        """Check a manifest and its objects, which then stay until the block ends."""
        async with AsyncExitStack() as spared:
            await spared.enter_async_context(self._collector.sparing([manifest]))
            summary = await self._read(manifest)
            await spared.enter_async_context(self._collector.sparing([summary.tree]))
            await spared.enter_async_context(self._collector.sparing(summary.objects))
            for names in batches(summary.objects):
                await self._require({name: summary.objects[name] for name in names})
                await asyncio.sleep(0)
            yield summary

    async def _read(self, manifest: str) -> Summary:
        row = self._inventory.catalog.object(manifest)
        if row is None or row.state != "present":
            self._inventory.arrived(await self._storeroom.sizes([manifest]))
            row = self._inventory.catalog.object(manifest)
        if row is None or row.state != "present":
            raise Conflict(f"The manifest {manifest} has not arrived; upload the files again.")
        if row.size > MOST_MANIFEST_BYTES:
            raise LimitExceeded(
                "The list of these files is too large to store. Split them among several folders."
            )
        async with self._reading:
            return await self._storeroom.run(self._summary, manifest, row.origin, row.size)

    def _summary(self, manifest: str, origin: str | None, size: int) -> Summary:
        data = self._storeroom.read(manifest, origin, 0, size)
        if hashlib.sha256(data).hexdigest() != manifest:
            raise InvalidInput(
                f"The manifest {manifest} does not match its SHA-256; check the fleet's storage."
            )
        return read_summary(data)

    async def _require(self, sizes: Mapping[str, int]) -> None:
        """Look for each object that is not known to be present, even one that this head never heard of."""
        await self._collector.look_for(self._inventory.absent(sizes))
        if absent := self._inventory.absent(sizes):
            raise Conflict(f"The object {next(iter(absent))} has not arrived whole; upload the files again.")
