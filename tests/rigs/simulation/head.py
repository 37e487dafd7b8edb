"""The World with the real library on its head, whose calls take steps and die with the scheduler."""

import asyncio

from rayfleet.errors import Unavailable
from rayfleet.specs.units import MIB
from rayfleet_actors.head.artifacts.inventory import Inventory
from rayfleet_actors.head.artifacts.library import Library
from rigs.library import FILE_SERVER
from rigs.simulation.faults import FailingDisk
from rigs.simulation.stepping import SteppedLoop
from rigs.simulation.storage import MemoryObjects, SteppedStoreroom
from rigs.world import World


class SteppedWorld(World):
    def __init__(self, dice, types, fleet):
        self.dice = dice
        self.now = 0.0
        # The library's graces last hours, which the scheduler's time-outs would not sit through.
        self.library_is_ahead_by = 0.0
        self.loop = SteppedLoop(dice, lambda: self.now)
        self.objects = MemoryObjects()
        self.trees = {}  # by id: all that anyone has begun to upload
        self.has_bucket = fleet["storage"] is not None
        self.is_calm = False  # then no message is lost
        self.on_start = self.on_exit = self.on_release = None
        self.library = None
        self._calls = []
        super().__init__(types, fleet, max_workers=4)
        self.disk = self.store.db = FailingDisk(self.store.db)
        if self.has_bucket:
            self.copy_store()

    def restart_scheduler(self):
        self._kill_library()
        self.links.clear()
        size = self.config.settings.retention.size
        inventory = Inventory(self.store, size and size * MIB, self._library_time)
        storeroom = SteppedStoreroom(self.objects, not self.has_bucket, self.loop, self._bucket_fails)
        self.scheduler = self.new_scheduler(code=inventory)
        self.library = Library(inventory, storeroom, FILE_SERVER, self.scheduler, self.copied)
        self._freeing = None

    def _library_time(self):
        return self.wall_time() + self.library_is_ahead_by

    def _kill_library(self):
        """A cancelled task takes no further step, so this is as sudden as a crash."""
        rounds = self.library.collector._rounds if self.library else ()
        for task in (*self._calls, *rounds):
            task.cancel()

    def mishap(self, share):
        return not self.is_calm and self.dice.chance(share)

    def _bucket_fails(self):
        return self.has_bucket and self.mishap(0.01)

    async def copied(self):
        """The barrier. Only when it returns is the copy sure to have what was committed before the call."""
        if self.has_bucket:
            await self.loop.pause()
            if self.mishap(0.05):
                raise Unavailable("The head's copy in the bucket is behind.")
            self.copy_store()
            await self.loop.pause()

    def on_head(self, work):
        """Run `work(library)` in the scheduler's process."""

        async def call():
            await self.loop.pause()
            return await work(library)

        library = self.library
        task = self.loop.start(call())
        self._calls.append(task)
        task.add_done_callback(self._calls.remove)
        return task

    async def ask(self, work):
        """Make a call from afar. It goes on even if the caller dies, and its answer may be lost."""
        call = self.on_head(work)
        await asyncio.wait([call])
        if call.cancelled() or self.mishap(0.03):
            raise Unavailable("The head did not answer.")
        return call.result()

    def free_what_was_let_go(self):
        """Keep this going, as the runtime does."""
        if self._freeing is None or self._freeing.done():
            self._freeing = self.on_head(lambda library: library.collector.free_what_was_let_go())

    async def upload(self, tree, ask, known=()):
        """Upload a tree step by step. The `known` objects are taken to be there, from an earlier version."""
        self.trees[tree.id] = tree
        sizes = {name: size for name, size in tree.sizes.items() if name not in known}
        for name in await ask(lambda library: library.offer_objects(sizes)):
            await self.loop.pause()
            self.objects.put(tree, name)
        await ask(lambda library: library.commit_tree(tree.manifest))

    def start_process(self, vm, launch):
        super().start_process(vm, launch)
        self.on_start(vm, launch)

    def exit(self, vm, key, code=0):
        """The attempt has not ended until its outputs are saved; see `end_attempt`."""
        self.on_exit(vm, key, code)

    def end_attempt(self, vm, key, code, **more):
        super().exit(vm, key, code, **more)

    def stop(self, vm):
        self.on_release(vm)
        super().stop(vm)

    def _end_or_stop_if_due(self, vm):
        super()._end_or_stop_if_due(vm)
        if vm.id not in self.vms:
            self.on_release(vm)
