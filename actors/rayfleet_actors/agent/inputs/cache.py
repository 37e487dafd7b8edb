"""What a node has of inputs, and the room that it can make for more."""

import asyncio
import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from rayfleet.specs.units import MIB, format_mib
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.inputs import trees
from rayfleet_actors.agent.inputs.entries import Entry, Facts
from rayfleet_actors.agent.launchers.launcher import Job, Leftover
from rayfleet_actors.agent.workspace.disks import Disk
from rayfleet_actors.agent.workspace.workspaces import Workspaces, remove
from rayfleet_actors.protocol.data import Input

MOST_REPORTED = 256
_LONGEST_REPORTED = 2000
_KEPT_SECONDS = 7 * 86400
_EVICTED = ".evicted"


class DoesNotFit(LaunchFailed):
    """Even without the unused inputs, the disk would be fuller than `disk_threshold`."""


@dataclass(eq=False)
class Promise:
    """Room that a transfer has been given and has not filled yet."""

    disk: Disk
    size: int


class InputCache:
    def __init__(self, workspaces: Workspaces, threshold: float, live_jobs: Callable[[], list[Job]]) -> None:
        self._disks = workspaces.disks
        self._threshold = threshold
        self._live_jobs = live_jobs
        self._whole: dict[Entry, Facts] = {}  # the least recently used first
        self._pins: Counter[Entry] = Counter()
        self._promises: list[Promise] = []
        self._making_room = asyncio.Lock()
        self._cached_bytes: dict[Disk, int] = {}  # forgotten at every change
        self.room_mib: int | None = None

    def load(self) -> None:
        """Read what earlier agents have cached. Blocks."""
        for entry, _ in self._last_uses(self._disks):
            if facts := entry.read_facts():
                self._whole[entry] = facts
        sizes = {disk: sum(facts.size for facts in self._on(disk).values()) for disk in self._disks}
        self._note_room(sizes)

    def facts_of(self, entry: Entry) -> Facts | None:
        return self._whole.get(entry)

    def note(self, entry: Entry, facts: Facts | None) -> None:
        """Note that an entry has just been used, and whether it is whole."""
        if self._whole.pop(entry, None) != facts or facts is None:
            self._cached_bytes = {}
        if facts:
            self._whole[entry] = facts
        with suppress(OSError):
            os.utime(entry.path)

    def newest_first(self) -> list[tuple[Entry, Facts]]:
        return list(reversed(self._whole.items()))

    def cached(self) -> list[str]:
        """Name the most recently used inputs, for the planner."""
        keys = dict.fromkeys(facts.key for facts in reversed(self._whole.values()))
        return [key for key in keys if len(key) <= _LONGEST_REPORTED][:MOST_REPORTED]

    def choose_disk(self, inputs: Collection[Input]) -> Disk:
        """Choose the disk that has most of these inputs, unless only another has room for the rest."""
        if len(self._disks) == 1:
            return self._disks[0]
        busy = self._in_use()

        def merit(disk: Disk) -> tuple[bool, int, int]:
            here = self._on(disk)
            sizes = {facts.key: facts.size for facts in here.values()}
            has = sum(sizes.get(each.cache_key, 0) for each in inputs)
            lacks = sum(each.size for each in inputs if each.cache_key not in sizes)
            unused = sum(facts.size for entry, facts in here.items() if entry not in busy)
            room = self.room_on(disk) + max(0, unused - has)
            return lacks <= room, has, room // 2**30

        return max(self._disks, key=merit)

    def room_on(self, disk: Disk) -> int:
        """Give the bytes that may still be written before the node would take no new action."""
        usage = shutil.disk_usage(disk.root)
        promised = sum(promise.size for promise in self._promises if promise.disk == disk)
        return int((usage.used + usage.free) * self._threshold) - usage.used - promised

    @contextmanager
    def pinned(self, entries: Collection[Entry]) -> Iterator[None]:
        self._pins.update(entries)
        try:
            yield
        finally:
            self._pins -= Counter(entries)

    @asynccontextmanager
    async def room_for(self, size: int, disk: Disk) -> AsyncIterator[Promise]:
        """Set room aside, after evicting unused inputs if need be. Raises DoesNotFit, having evicted none."""
        async with self._making_room:
            if size and self.room_on(disk) < size:
                await self._make_room(size, disk)
            promise = Promise(disk, size)
            self._promises.append(promise)
        try:
            yield promise
        finally:
            self._promises.remove(promise)

    async def _make_room(self, size: int, disk: Disk) -> None:
        busy = self._in_use()
        unused = [entry for entry, _ in self._last_uses([disk]) if entry not in busy]
        freeable = await asyncio.to_thread(lambda: sum(map(self._size_of, unused)))
        if self.room_on(disk) + freeable < size:
            raise self.refusal(size, disk, freeable)
        for entry in unused:
            await self._evict(entry)
            if self.room_on(disk) >= size:
                return
        raise self.refusal(size, disk)  # they shared their files with inputs that are in use

    def _size_of(self, entry: Entry) -> int:
        facts = self._whole.get(entry)
        return facts.size if facts else trees.bytes_on_disk(entry.path)

    def refusal(self, size: int, disk: Disk, freeable: int = 0) -> DoesNotFit:
        room = max(0, self.room_on(disk) + freeable)
        return DoesNotFit(
            f"it needs {format_mib(-(-size // MIB))} of disk, but {os.path.dirname(disk.root)} has room for "
            f"{format_mib(room // MIB)} below the disk_threshold of {self._threshold:.0%}, even without the "
            "inputs that no action uses; give the node type a larger disk, or run fewer actions on it"
        )

    def leftovers(self) -> list[Leftover]:
        stale_before = time.time() - _KEPT_SECONDS
        found = []
        for entry, used_at in self._last_uses(self._disks):
            expired = used_at < stale_before or entry.path.endswith(_EVICTED)
            found.append(Leftover(used_at, entry.path, partial(self._evict, entry), expired))
        return found

    async def _evict(self, entry: Entry) -> None:
        if entry in self._in_use():
            return
        self._whole.pop(entry, None)
        aside = f"{os.path.dirname(entry.path)}/{os.urandom(8).hex()}{_EVICTED}"
        with suppress(FileNotFoundError):
            os.rename(entry.path, aside)  # so that a new fetch can begin while it is removed
        await remove(aside)
        self._cached_bytes = {}

    def _in_use(self) -> set[Entry]:
        """Attempts' records name their inputs, so this holds after the agent has restarted."""
        loans = (loan for job in self._live_jobs() for loan in job.facts.get("inputs", {}).values())
        return {*self._pins, *(Entry(loan["entry"]) for loan in loans)}

    def _on(self, disk: Disk) -> dict[Entry, Facts]:
        return {entry: facts for entry, facts in self._whole.items() if entry.is_on(disk)}

    def _last_uses(self, disks: list[Disk]) -> list[tuple[Entry, float]]:
        """List the entries on these disks, whole or not, the least recently used first."""
        found = []
        for disk in disks:
            with suppress(FileNotFoundError), os.scandir(disk.inputs) as folders:
                found += [(Entry(folder.path), folder.stat().st_mtime) for folder in folders]
        return sorted(found, key=lambda pair: pair[1])

    async def measure(self) -> None:
        """Renew `room_mib`. That takes an idle node, as only then are its workspaces known to be empty."""
        if self._live_jobs():
            return
        sizes = self._cached_bytes
        for disk in set(self._disks) - sizes.keys():
            sizes[disk] = await asyncio.to_thread(trees.bytes_on_disk, disk.inputs)
        if sizes is self._cached_bytes and not self._live_jobs():
            self._note_room(sizes)

    def _note_room(self, cached: dict[Disk, int]) -> None:
        with suppress(OSError):
            self.room_mib = max(0, *(self.room_on(disk) + cached[disk] for disk in self._disks)) // MIB
