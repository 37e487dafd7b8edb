"""Compares the catalog with the objects that are really there, and mends it."""

import asyncio
import logging
from itertools import islice

from rayfleet.specs.units import format_bytes
from rayfleet_actors.head.artifacts.collector import Collector
from rayfleet_actors.head.artifacts.inventory import BATCH, STRAYS_KEPT, Inventory, pages
from rayfleet_actors.head.artifacts.layout import DIGEST, OBJECTS
from rayfleet_actors.head.artifacts.removal import Scheduling
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.head.store.environments import cached_objects

logger = logging.getLogger(__name__)


class Stocktaking:
    """One round. A listing is old by the time it is read, so each difference is looked at once more.

    Strays come from an upload that a restored head missed, or from a store that was lost or replaced.
    """

    def __init__(
        self, inventory: Inventory, storeroom: Storeroom, collector: Collector, scheduler: Scheduling
    ) -> None:
        self._inventory = inventory
        self._catalog = inventory.catalog
        self._storeroom = storeroom
        self._collector = collector
        self._scheduler = scheduler
        self._seen: set[int] = set()  # hashes, which take less memory than names
        self._strays = 0
        self._stray_bytes = 0
        self._missing = 0

    async def run(self) -> None:
        if not self._storeroom.is_on_disk or self._storeroom.folder.root.exists():
            await self._go_through_listing()
        for page in pages(self._catalog.all_objects):
            present = [row.name for row in page if row.state == "present" and row.origin is None]
            await self._doubt([name for name in present if hash(name) not in self._seen])
            await asyncio.sleep(0)
        self._report()

    async def _go_through_listing(self) -> None:
        listing = iter(self._storeroom.objects.listing(OBJECTS))
        while listed := await self._storeroom.run(lambda: list(islice(listing, BATCH))):
            names = set(filter(DIGEST.fullmatch, (one.name.removeprefix(f"{OBJECTS}/") for one in listed)))
            self._seen.update(map(hash, names))
            known = self._catalog.objects(names)
            await self._enter({name for name in names if name not in known or known[name].state == "offered"})

    async def _enter(self, names: set[str]) -> None:
        async with self._collector.sparing(names):
            found = await self._storeroom.sizes(sorted(names))
            known = self._catalog.objects(found)
            strays = {name: size for name, size in found.items() if name not in known}
            self._inventory.arrived(
                {name: row.size for name, row in known.items() if row.size == found[name]}
            )
            self._inventory.arrived(strays, wanted=STRAYS_KEPT)
        self._strays += len(strays)
        self._stray_bytes += sum(strays.values())

    async def _doubt(self, names: list[str]) -> None:
        """Have the next upload of a lost object send it again, or its tree would be torn."""
        async with self._collector.sparing(names):
            if missing := set(names) - (await self._storeroom.sizes(names)).keys():
                self._catalog.doubt(missing)
                # A backup leaves environments out, and nodes build them again.
                self._missing += len(missing - cached_objects(self._inventory.store))

    def _report(self) -> None:
        place = self._storeroom.objects
        if self._missing:
            logger.error(
                "%d stored objects are missing from %s, so some data cannot be fetched. Check that nothing "
                "else deletes there, such as a bucket's lifecycle rule.",
                self._missing,
                place,
            )
        if self._strays:
            self._scheduler.announce(
                "storage.strays", "storage", {"objects": self._strays, "bytes": self._stray_bytes}
            )
            logger.warning(
                "%s has %s in %d objects that the store does not know. Unless an upload takes them up, they "
                "are deleted in 7 days, or earlier if room is short.",
                place,
                format_bytes(self._stray_bytes),
                self._strays,
            )
