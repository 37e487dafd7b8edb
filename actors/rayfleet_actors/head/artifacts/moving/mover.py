"""Moves registered files in, on first use or else in the background. A move may be cut short at any step."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from rayfleet.errors import FleetError, InvalidInput, Unavailable
from rayfleet.storage.manifests import Summary
from rayfleet_actors.head.artifacts.collector import Collector, go_through
from rayfleet_actors.head.artifacts.commits import Commits
from rayfleet_actors.head.artifacts.inventory import Inventory, pages
from rayfleet_actors.head.artifacts.layout import OldOutputs
from rayfleet_actors.head.artifacts.moving.registration import register_all
from rayfleet_actors.head.artifacts.moving.tars import import_tar
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.head.store.catalog import ObjectRow
from rayfleet_actors.waiting import cancel_all

_WAIT_SECONDS = 20  # then the caller is told to ask again, and the move goes on
_MOVES_AT_ONCE = 4

logger = logging.getLogger(__name__)


class Mover:
    def __init__(
        self,
        inventory: Inventory,
        storeroom: Storeroom,
        collector: Collector,
        commits: Commits,
        copied: Callable[[], Awaitable[None]],
    ) -> None:
        self._inventory = inventory
        self._catalog = inventory.catalog
        self._storeroom = storeroom
        self._collector = collector
        self._commits = commits
        self._copied = copied
        self._left_over = register_all(inventory, storeroom)  # files whose bytes have been moved in
        self._moves: dict[str, asyncio.Task[FleetError | None]] = {}
        self._slots = asyncio.Semaphore(_MOVES_AT_ONCE)
        self._closed = threading.Event()
        self._failures: dict[str, FleetError] = {}  # of each object's last move

    async def close(self) -> None:
        self._closed.set()
        await cancel_all(self._moves.values())

    async def bring_in(self, names: Collection[str]) -> None:
        """Return once these are in their place. Raises Unavailable if that takes long."""
        if not names:
            return
        done, unfinished = await asyncio.wait(list(map(self._move_of, names)), timeout=_WAIT_SECONDS)
        for move in done:
            if failure := move.result():
                raise failure
        if unfinished:
            raise Unavailable("The head is still moving this data to its new place; try again in a moment.")

    async def move_all(self) -> None:
        for page in pages(self._catalog.elsewhere):
            for row in page:
                is_damaged = isinstance(self._failures.get(row.name), InvalidInput)
                if self._is_due(row) and not is_damaged:
                    await asyncio.wait([self._move_of(row.name)])
            await self._delete_left_over()
        await self._delete_left_over()

    def _is_due(self, row: ObjectRow) -> bool:
        if row.origin is None or row.state != "present":
            return False
        if OldOutputs.at(row.origin):
            tree = self._catalog.tree(row.name)
            return tree is not None and tree.manifest is None
        return True

    def _move_of(self, name: str) -> "asyncio.Task[FleetError | None]":
        if name not in self._moves:
            self._moves[name] = asyncio.create_task(self._try_move(name))
            self._moves[name].add_done_callback(lambda _: self._moves.pop(name))
        return self._moves[name]

    async def _try_move(self, name: str) -> FleetError | None:
        try:
            async with self._slots, self._collector.sparing([name]):
                await self._move(name)
        except (FleetError, OSError) as cause:
            error = (
                cause if isinstance(cause, FleetError) else FleetError(f"Cannot move stored data: {cause}.")
            )
            if name not in self._failures:
                logger.warning("Stored data stays in its old place for now. %s", error)
            self._failures[name] = error
            return error
        self._failures.pop(name, None)
        return None

    async def _move(self, name: str) -> None:
        row = self._catalog.object(name)
        if row is None or row.origin is None or not self._is_due(row):
            return
        self._inventory.store.check_writable()  # a sealed head's folder is being saved
        if tar := OldOutputs.at(row.origin):
            await self._import(tar)
            return
        await self._storeroom.run(self._storeroom.take_in, name, self._storeroom.head / row.origin)
        self._catalog.set_origin(name, None, row.size)
        self._left_over.append(row.origin)

    async def _import(self, tar: OldOutputs) -> None:
        manifest = await self._storeroom.run(import_tar, self._storeroom, tar, self._closed)
        # Until the end its bytes count twice, for which no other action must be evicted.
        async with self._collector.turn, self._commits.verified(manifest) as summary:
            await go_through(self._inventory.link(tar.tree, [manifest, *summary.objects]))
            self._swap(tar, manifest, summary)
            await go_through(self._inventory.withdraw([manifest, *summary.objects]))
        self._collector.let_go(tar.tree)

    def _swap(self, tar: OldOutputs, manifest: str, summary: Summary) -> None:
        """Give the tree its manifest, and leave the tar to collection."""
        tree = self._catalog.tree(tar.tree)
        assert tree, "it is spared"
        references = self._inventory.references
        with self._inventory.store.transaction():
            self._catalog.put_tree(tree._replace(manifest=manifest, size=summary.size, files=summary.files))
            self._catalog.remove_contents(tar.tree, [tar.tree])
            self._catalog.set_origin(tar.tree, tar.origin, size=0)
            for action in self._catalog.actions_with_snapshot(tar.tree):
                if snapshot := references.snapshot(action):
                    references.put_snapshot(action, replace(snapshot, size=summary.size, files=summary.files))

    async def _delete_left_over(self) -> None:
        origins = list(self._left_over)
        if origins:
            await self._copied()
        for origin in origins:
            self._inventory.store.check_writable()
            await self._storeroom.run(self._storeroom.delete_origin, origin)
        del self._left_over[: len(origins)]
