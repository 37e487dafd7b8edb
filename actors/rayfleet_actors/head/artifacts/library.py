"""The library keeps code, inputs and outputs for as long as something names them, and caches environments.

Bytes do not pass through it: it hands out URLs of the bucket or of the file server, and keeps the catalog.
"""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from rayfleet.errors import InvalidInput, LimitExceeded, NotFound, StoreError
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.artifacts import snapshots
from rayfleet_actors.head.artifacts.archives import Archives
from rayfleet_actors.head.artifacts.code import Code
from rayfleet_actors.head.artifacts.collector import Collector
from rayfleet_actors.head.artifacts.commits import Commits
from rayfleet_actors.head.artifacts.environments import Environments
from rayfleet_actors.head.artifacts.inventory import Inventory, Usage, batches, pages
from rayfleet_actors.head.artifacts.layout import DIGEST, object_name
from rayfleet_actors.head.artifacts.moving.mover import Mover
from rayfleet_actors.head.artifacts.moving.old_agents import OldUploads
from rayfleet_actors.head.artifacts.removal import Removal, Scheduling
from rayfleet_actors.head.artifacts.serving import FileServer
from rayfleet_actors.head.artifacts.serving.signing import URL_SECONDS
from rayfleet_actors.head.artifacts.stocktaking import Stocktaking
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.head.store.catalog import ObjectRow
from rayfleet_actors.protocol.messages import AttemptKey

MOST_OBJECTS = 10_000  # in one call
MOST_OFFERED_BYTES = 2**30  # of one object; pieces are far smaller, but a manifest is an object too
_FREEING_SECONDS = 20  # then a removal returns, and collection goes on


class Library:
    def __init__(
        self,
        inventory: Inventory,
        storeroom: Storeroom,
        files: FileServer,
        scheduler: Scheduling,
        copied: Callable[[], Awaitable[None]],
    ) -> None:
        self.inventory = inventory
        self.storeroom = storeroom
        self.on_saved: Callable[[str], None] = lambda action: None
        self._catalog = inventory.catalog
        self._files = files
        self._scheduler = scheduler
        self._copied = copied
        self._upkeep = asyncio.Lock()  # or the objects of a half-done import would be taken for strays
        self._removal = Removal(inventory, scheduler)
        self.environments = Environments(inventory)
        self.collector = Collector(inventory, storeroom, scheduler, copied, self.environments)
        self.code = Code(inventory, storeroom, self.collector)
        self._commits = Commits(inventory, storeroom, self.collector)
        self.mover = Mover(inventory, storeroom, self.collector, self._commits, copied)
        self.archives = Archives(inventory, storeroom)
        self.old_uploads = OldUploads(
            inventory, storeroom, self.collector, self.mover, lambda: scheduler.is_taking_over
        )

    async def close(self) -> None:
        await self.mover.close()
        await self.collector.close()

    async def take_stock(self) -> None:
        async with self._upkeep:
            await Stocktaking(self.inventory, self.storeroom, self.collector, self._scheduler).run()

    async def move_in(self) -> None:
        async with self._upkeep:
            await self.mover.move_all()

    async def tidy(self) -> None:
        self.old_uploads.discard_abandoned()
        self.environments.forget_unused()
        await self.collector.collect()

    def usage(self) -> Usage:
        return self.inventory.usage()

    # The calls of `rayfleet.storage.repository.Desk`. A URL of the file server is `absolute` on request.

    async def find_tree(self, tree: str) -> str | None:
        _check_names([tree])
        found = self.inventory.use_tree(tree)
        if found and found.manifest is None:
            await self.mover.bring_in([tree])
            found = self.inventory.use_tree(tree)
        if found is None or found.manifest is None:
            return None
        # A torn input is as good as none, so that it is uploaded again. Of outputs, any rest is worth having.
        if not (self._catalog.actions_with_snapshot(tree) or await self._is_whole(tree)):
            return None
        return found.manifest if await self._present([found.manifest]) else None

    async def _is_whole(self, tree: str) -> bool:
        for page in pages(partial(self._catalog.doubted, tree)):
            if len(await self._present([row.name for row in page])) < len(page):
                return False
        return True

    async def offer_objects(
        self, sizes: Mapping[str, int], *, absolute: bool = False, is_environment: bool = False
    ) -> dict[str, str]:
        _check_names(sizes)
        for name, size in sizes.items():
            if not 0 <= size <= MOST_OFFERED_BYTES:
                raise InvalidInput(f"The object {name} cannot have {size} bytes; the most is 1GiB.")
        async with self.collector.sparing(sizes):
            for names in batches(sizes):
                await self.collector.look_for(self.inventory.unsure({name: sizes[name] for name in names}))
                await asyncio.sleep(0)
            if is_environment:
                self.collector.require_free_room(sizes)
                missing = self.inventory.offer(sizes, kept=0)  # so they go as soon as room is short
            else:
                await self.collector.make_room(sizes)
                missing = self.inventory.offer(sizes)
        return await self._urls("PUT", missing, absolute)

    async def locate_objects(self, objects: Sequence[str], *, absolute: bool = False) -> dict[str, str]:
        _check_names(objects)
        if len(objects) == 1:  # as a reader asks whose URL has found nothing
            await self._notice_loss_of(objects[0])
        rows = await self._present(objects)
        for name in objects:
            if name not in rows:
                raise _not_there(name)
        if objects:
            self.inventory.use_trees_of(objects[0])  # among them is the one that is being fetched
        await self.mover.bring_in([row.name for row in rows.values() if row.origin])
        return await self._urls("GET", {name: row.size for name, row in rows.items()}, absolute)

    async def commit_tree(self, manifest: str, *, is_environment: bool = False) -> None:
        _check_names([manifest])
        await self._commits.commit(manifest, is_environment)
        await self._copied()  # an action that a restored head adopts may name it

    async def _notice_loss_of(self, name: str) -> None:
        """If something else has deleted an object, have all of its trees looked for anew."""
        row = self._catalog.object(name)
        if row is None or row.state != "present" or row.origin or await self.storeroom.sizes([name]):
            return
        with suppress(StoreError), self.inventory.store.transaction():
            self._catalog.doubt([name])
            self._catalog.doubt_neighbours(name)

    async def _present(self, names: Sequence[str]) -> dict[str, ObjectRow]:
        rows = self._catalog.objects(names)
        if unsure := {name: row.size for name, row in rows.items() if row.state == "offered"}:
            async with self.collector.sparing(unsure):
                await self.collector.look_for(unsure)
            rows = self._catalog.objects(names)
        return {name: row for name, row in rows.items() if row.state == "present"}

    async def _urls(
        self, method: Literal["GET", "PUT"], sizes: dict[str, int], absolute: bool
    ) -> dict[str, str]:
        def sign() -> dict[str, str]:
            urls = self.storeroom.objects.sign(method, list(map(object_name, sizes)), URL_SECONDS)
            if urls is not None:
                return dict(zip(sizes, urls, strict=True))
            return {
                name: self._files.url(method, name, size if method == "PUT" else None, absolute=absolute)
                for name, size in sizes.items()
            }

        return await self.storeroom.run(sign) if sizes else {}

    # Snapshots.

    def snapshot(self, action: str) -> Snapshot | None:
        return self.inventory.references.snapshot(action)

    async def save_snapshot(self, key: AttemptKey, snapshot: Snapshot) -> None:
        left_over = snapshots.save(self.inventory, key, snapshot, self._scheduler.is_taking_over)
        self.on_saved(key.action)
        if left_over:
            with suppress(StoreError):  # the next round of collection finds it too
                self.collector.let_go(left_over.tree)
        await self._copied()

    # Code.

    def has_code(self, digest: str) -> bool:
        return self.inventory.has_code(digest)

    def refuse_code(self, objects: Sequence[str]) -> None:
        """Raise NotFound for an object that is in no tree. Code may hold keys, so only nodes may read it."""
        for row in self._catalog.objects(objects).values():
            if row.trees == 0:
                raise _not_there(row.name)

    async def write_code(self, digest: str, parts: AsyncIterable[bytes]) -> None:
        await self.code.write(digest, parts)
        await self._copied()

    # Removal.

    async def remove(self, ids: Sequence[str], user: str | None = None) -> list[str]:
        """Remove ended actions, all or none, and give their ids. Bytes that only they named are deleted."""
        removed = self._removal.remove(ids, user)
        await asyncio.wait([self.collector.collect_soon()], timeout=_FREEING_SECONDS)
        return removed


def _not_there(object: str) -> NotFound:
    return NotFound(f"The stored object {object} is not there. Its files may have been removed.")


def _check_names(names: Iterable[str]) -> None:
    for count, name in enumerate(names, 1):
        if count > MOST_OBJECTS:
            raise LimitExceeded(f"One call takes at most {MOST_OBJECTS} objects; make several.")
        if not DIGEST.fullmatch(name):
            raise InvalidInput(f"{name[:80]!r} does not name stored data, as it is not 64 hex digits.")
