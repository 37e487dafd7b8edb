"""Deletes what nothing names, and makes room. It drives the steps that `garbage` and `eviction` decide."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress

from rayfleet.errors import Conflict, FleetError, NoRoom, NotFound
from rayfleet.specs.units import format_bytes
from rayfleet_actors.head.artifacts.environments import Environments
from rayfleet_actors.head.artifacts.eviction import Eviction
from rayfleet_actors.head.artifacts.garbage import Garbage
from rayfleet_actors.head.artifacts.inventory import Inventory, pages
from rayfleet_actors.head.artifacts.removal import Removal, Scheduling
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.waiting import cancel_all

_REST_FOR_WORK = 20  # so that searching a long history for room takes a small share of the time


async def go_through(steps: Iterable[None]) -> None:
    """Run synchronous work that yields after each batch, and let the loop turn in between."""
    for _ in steps:
        await asyncio.sleep(0)


def _no_room_for_environment(size: int) -> NoRoom:
    return NoRoom(
        f"the fleet's storage has no room for its {format_bytes(size)}; "
        "raise fleet.retention.size, or delete ended actions with `rayfleet rm`"
    )


class Collector:
    def __init__(
        self,
        inventory: Inventory,
        storeroom: Storeroom,
        scheduler: Scheduling,
        copied: Callable[[], Awaitable[None]],
        environments: Environments,
    ) -> None:
        self._environments = environments
        self._inventory = inventory
        self._catalog = inventory.catalog
        self._storeroom = storeroom
        self._scheduler = scheduler
        self._removal = Removal(inventory, scheduler)
        self._copied = copied
        self._garbage = Garbage(inventory)
        self.turn = asyncio.Lock()  # whoever has it knows that nothing is collected or evicted
        self._deletion = asyncio.Lock()
        self._has_garbage = asyncio.Event()
        self._most_freeable = (0, 0.0)  # in bytes, and until when that is believed
        self._search_rests_until = 0.0
        self._rounds: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await cancel_all(self._rounds)

    @asynccontextmanager
    async def sparing(self, names: Collection[str]) -> AsyncIterator[None]:
        """Keep these objects and trees from being deleted. A deletion that has begun is waited for."""
        with self._inventory.pinned(names):
            if self._garbage.is_deleting(names):
                async with self._deletion:
                    self._garbage.is_deleting(names)  # raises if it has failed
            yield

    async def look_for(self, sizes: Mapping[str, int]) -> None:
        """Note those of these objects that have arrived whole. The caller is sparing them."""
        found = await self._storeroom.sizes(list(sizes))
        self._inventory.arrived({name: size for name, size in found.items() if size == sizes[name]})

    # Collection.

    def let_go(self, id: str) -> None:
        """Have a tree that has just lost a name freed soon, if nothing else keeps it."""
        tree = self._catalog.tree(id)
        if tree and not self._scheduler.is_taking_over:
            self._garbage.drop_unnamed([tree])
            self._has_garbage.set()

    async def free_what_was_let_go(self) -> None:
        await self._has_garbage.wait()
        self._has_garbage.clear()
        async with self.turn:
            await self._free_objects(pressed=False)

    async def collect(self) -> None:
        async with self.turn:
            await self._collect(pressed=False)
            if self._excess({}) > 0:  # as when the limit was lowered
                await self._collect(pressed=True)
                await self._drop_environments(lambda: self._excess({}) > 0)
                await self._evict(self._excess({}), or_less=True)

    def collect_soon(self) -> "asyncio.Task[None]":
        """Start a round that goes on even if nobody waits for its end."""

        async def collect() -> None:
            with suppress(FleetError):  # the next regular round meets the error too, and logs it
                await self.collect()

        round = asyncio.create_task(collect())
        self._rounds.add(round)
        round.add_done_callback(self._rounds.discard)
        return round

    async def _collect(self, pressed: bool) -> None:
        if self._scheduler.is_taking_over:
            return  # an action that is yet to be adopted may name anything
        began = self._inventory.now()
        if not pressed or began >= self._search_rests_until:
            await go_through(self._garbage.drop_trees(pressed))
            self._search_rests_until = self._end_of_rest(began) if pressed else 0.0
        await self._free_objects(pressed)

    async def _free_objects(self, pressed: bool) -> None:
        await go_through(self._garbage.doom_objects(pressed))
        for page in pages(self._catalog.doomed):
            await self._copied()  # an older copy may still name them, and a fenced head stops here
            async with self._deletion:
                with self._garbage.deleting([row.name for row in page]) as doomed:
                    await self._storeroom.run(self._storeroom.delete, doomed)

    # Room.

    async def make_room(self, sizes: Mapping[str, int], *, already_on_disk: bool = False) -> None:
        """Return when these objects fit, or raise NoRoom. Offer them before the next wait."""

        def lacks_disk() -> bool:
            return not already_on_disk and self._lack_of_disk(sizes) > 0

        def lacks_allowance() -> bool:
            return self._inventory.growth(sizes) > 0 and self._excess(sizes) > 0

        if lacks_disk():
            await self._look_for_expected()
        if not (lacks_disk() or lacks_allowance()):
            return
        async with self.turn:
            await self._collect(pressed=True)
            await self._drop_environments(lambda: lacks_disk() or lacks_allowance())
            while lacks_allowance():
                if not await self._evict(self._excess(sizes)):
                    raise self._over_limit(sizes)
            if lacks_disk():
                raise self._disk_is_full(self._inventory.unexpected(sizes))

    async def make_room_on_disk(self, size: int) -> None:
        """Return when a file of this size may be written on the head, or raise NoRoom."""
        if self._storeroom.room_on_disk() < size:
            async with self.turn:
                await self._collect(pressed=True)
                if self._storeroom.is_on_disk:
                    await self._drop_environments(lambda: self._storeroom.room_on_disk() < size)
            if self._storeroom.room_on_disk() < size:
                raise self._disk_is_full(size)

    # Environments are a cache. They go before anything else does, and nothing else goes for them.

    async def make_room_for_environment(self, size: int) -> None:
        async with self.turn:
            replaceable = self._environments.replaceable()
            if size <= self._free_room() + sum(replaceable.values()):
                await self._drop_environments(lambda: self._free_room() < size, among=replaceable)
        if self._free_room() < size:
            raise _no_room_for_environment(size)

    def require_free_room(self, sizes: Mapping[str, int]) -> None:
        if (growth := self._inventory.growth(sizes)) > max(self._free_room(), 0):
            raise _no_room_for_environment(growth)

    async def discard_environment(self, tree: str) -> None:
        """Delete a damaged one at once, or the next upload would take its objects for good ones."""
        async with self.turn:
            await self._drop_environments(lambda: True, among=[tree])

    async def _drop_environments(
        self, lacks_room: Callable[[], bool], among: Collection[str] | None = None
    ) -> None:
        for tree in self._environments.oldest_first():
            if self._scheduler.is_taking_over or not lacks_room():
                return
            if among is None or tree in among:
                self._environments.forget(tree)
                self.let_go(tree)
                await self._free_objects(pressed=among is None)

    def _free_room(self) -> float:
        kept, limit = self._inventory.usage()
        on_disk = self._storeroom.room_on_disk() - self._catalog.expected_bytes(self._inventory.now())
        return min(
            math.inf if limit is None else limit - kept, on_disk if self._storeroom.is_on_disk else math.inf
        )

    def _excess(self, sizes: Mapping[str, int]) -> int:
        kept, limit = self._inventory.usage()
        return 0 if limit is None else kept + self._inventory.growth(sizes) - limit

    def _lack_of_disk(self, sizes: Mapping[str, int]) -> int:
        needed = self._inventory.unexpected(sizes) if self._storeroom.is_on_disk else 0
        if not needed:
            return 0
        return needed + self._catalog.expected_bytes(self._inventory.now()) - self._storeroom.room_on_disk()

    async def _look_for_expected(self) -> None:
        """An object that has arrived unnoticed counts twice: as expected, and as used on the disk."""
        for page in pages(self._catalog.offered):
            sizes = {row.name: row.size for row in page}
            async with self.sparing(sizes):
                await self.look_for(sizes)

    async def _evict(self, needed: int, or_less: bool = False) -> bool:
        """Remove the oldest ended actions, if that frees enough. Say whether any went."""
        if needed <= 0 or self._scheduler.is_taking_over or (self._is_hopeless(needed) and not or_less):
            return False
        began = self._inventory.now()
        eviction = Eviction(self._inventory, needed)
        await go_through(eviction.plan())
        if eviction.freed < needed and not or_less:
            self._most_freeable = (eviction.freed, self._end_of_rest(began))
            return False
        await self._copied()  # a fenced head stops here
        removed: list[str] = []
        for unit, held in eviction.chosen.items():
            with suppress(Conflict, NotFound):  # it was restarted, needed or removed since it was chosen
                removed += self._removal.evict(unit)
            self._garbage.drop_unnamed(list(filter(None, map(self._catalog.tree, held))), pressed=True)
            await asyncio.sleep(0)
        await self._free_objects(pressed=True)
        return bool(removed)

    def _is_hopeless(self, needed: int) -> bool:
        most, until = self._most_freeable
        return needed > self._inventory.usage().kept or (needed > most and self._inventory.now() < until)

    def _end_of_rest(self, began: float) -> float:
        """Say until when a search that has just ended is not repeated. Each upload might ask for it."""
        now = self._inventory.now()
        return now + _REST_FOR_WORK * (now - began)

    def _over_limit(self, sizes: Mapping[str, int]) -> NoRoom:
        kept, limit = self._inventory.usage()
        return NoRoom(
            f"There is no room for {format_bytes(self._inventory.growth(sizes))} more: the fleet keeps "
            f"{format_bytes(kept)}, and retention.size is {format_bytes(limit or 0)}. Removing old actions "
            "would not free enough, as the data is in use or under an hour old. Raise fleet.retention.size, "
            "or delete ended actions with `rayfleet rm`."
        )

    def _disk_is_full(self, needed: int) -> NoRoom:
        expected = self._catalog.expected_bytes(self._inventory.now()) if self._storeroom.is_on_disk else 0
        room = max(self._storeroom.room_on_disk() - expected, 0)
        return NoRoom(
            f"There is no room for {format_bytes(needed)} more: the head's disk is nearly full, and can take "
            f"{format_bytes(room)}. The fleet keeps {format_bytes(self._inventory.usage().kept)} of data. "
            "Delete ended actions with `rayfleet rm`, give the head a larger disk, or set fleet.storage."
        )
