"""Gives attempts their inputs, fetching each version once.

A container mounts the cached files read-only. A process gets a tree of hard links to them, so that its inputs
are real folders below its own.
"""

import asyncio
import logging
import os
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from rayfleet.errors import FleetError
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.inputs import trees
from rayfleet_actors.agent.inputs.cache import DoesNotFit, InputCache
from rayfleet_actors.agent.inputs.checks import Checks
from rayfleet_actors.agent.inputs.entries import Entry, Facts
from rayfleet_actors.agent.inputs.meter import showing_progress
from rayfleet_actors.agent.inputs.origins import Origin, Plan, TreeOrigin
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace import layout
from rayfleet_actors.agent.workspace.disks import Disk
from rayfleet_actors.agent.workspace.workspaces import remove
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.messages import Head
from rayfleet_actors.waiting import cancel_all

_log = logging.getLogger(__name__)
_AT_ONCE = 4  # inputs of one attempt


class Lender:
    def __init__(self, cache: InputCache, head: Head, checks: Checks) -> None:
        self._checks = checks
        self._cache = cache
        self._head = head
        self._locks: WeakValueDictionary[Entry, asyncio.Lock] = WeakValueDictionary()
        self._fetching: dict[Entry, tuple[int, int]] = {}  # the bytes that are done, and all
        self._spares_to_come: dict[Entry, asyncio.Task[None]] = {}

    async def close(self) -> None:
        await cancel_all(self._spares_to_come.values())

    async def lend(self, job: Job, disk: Disk) -> None:
        """Put all of a job's inputs in place, and describe each in `job.facts["inputs"]`."""
        job.facts["inputs"] = {}
        turns = asyncio.Semaphore(_AT_ONCE)
        failure = None
        async with showing_progress(job, "fetching its inputs", partial(self._progress_of, job)):
            try:
                async with asyncio.TaskGroup() as group:
                    for given in job.launch.inputs:
                        group.create_task(self._lend_one(job, given, disk, turns))
            except ExceptionGroup as failures:
                failure = failures.exceptions[0]
        if failure:
            raise failure  # and not in the handler, where it would lose the cause that says whose fault it is
        if job.launch.spec.image is None:
            self._checks.forget()

    def _progress_of(self, job: Job) -> tuple[int, int]:
        """Sum up a job's inputs, whichever attempt is fetching them."""
        parts = []
        for given in job.launch.inputs:
            entry = Entry(job.facts["inputs"].get(given.name, {}).get("entry", ""))
            facts = self._cache.facts_of(entry)
            parts.append((facts.size, facts.size) if facts else self._fetching.get(entry, (0, given.size)))
        return sum(done for done, _ in parts), sum(total for _, total in parts)

    async def _lend_one(self, job: Job, given: Input, disk: Disk, turns: asyncio.Semaphore) -> None:
        try:
            origin: Origin
            if given.url:
                from rayfleet_actors.agent.inputs.url_origin import UrlOrigin

                origin = UrlOrigin(given.url, job.launch.spec.env | job.launch.secrets, self._head)
                async with turns:
                    entry = await origin.entry_on(disk)
            else:
                origin = TreeOrigin(given, self._head)
                entry = await origin.entry_on(disk)
            # Noted before its turn, so that no room is made for the job's other inputs at its cost.
            loan = job.facts["inputs"][given.name] = {"entry": entry.path, "content": entry.content}
            async with turns:
                facts = await self._put_in_place(job, given, origin, entry, disk)
            loan["fingerprint"] = facts.fingerprint
        except (FleetError, OSError) as error:
            raise LaunchFailed(f"input {given.name}: {error}") from None

    async def _put_in_place(self, job: Job, given: Input, origin: Origin, entry: Entry, disk: Disk) -> Facts:
        target = await _clear_way(job, given.name)
        linked = target if job.launch.spec.image is None else None
        async with self._locks.setdefault(entry, asyncio.Lock()):
            facts = self._cache.facts_of(entry)
            is_lent = bool(facts and linked and await self._lend_spare(job, entry, facts, linked))
            if facts and not is_lent and not await self._checks.is_intact(job, entry, facts, entry.content):
                job.notice(f"its input {given.name} had been changed on the node, and is fetched again")
                await self._distrust(entry, given)
                facts = None
            facts = facts or await self._fetch(given, origin, entry, disk)
            self._cache.note(entry, facts)
        if linked and not is_lent:
            await on_own_thread(partial(trees.link_tree, entry.content, linked))
        elif target and not linked:
            _make_mount_point(target, entry.content)
        if linked:
            self._order_spare(entry, facts)
        return facts

    async def _lend_spare(self, job: Job, entry: Entry, facts: Facts, target: str) -> bool:
        if not entry.lend_spare(target):
            return False
        if await self._checks.is_intact(job, entry, facts, target):
            return True
        await remove(target)
        return False

    async def _distrust(self, entry: Entry, given: Input) -> None:
        self._cache.note(entry, None)
        if given.url:  # without digests, nothing tells which files are still right
            await remove(entry.data)
        for spare in entry.spares():
            await remove(str(spare))
        entry.mark_partial()

    async def _fetch(self, given: Input, origin: Origin, entry: Entry, disk: Disk) -> Facts:
        os.makedirs(entry.data, exist_ok=True)
        self._cache.note(entry, None)
        plan = await origin.plan(entry, self._cache.newest_first())
        try:
            with self._cache.pinned(plan.donors):
                await self._fill(origin, entry, disk, plan)
        except DoesNotFit:
            if not plan.donors:
                raise
            await self._fill(origin, entry, disk, Plan(plan.size, plan.files, plan.missing))  # in their room
        return await on_own_thread(lambda _: entry.mark_whole(given, plan.size, plan.files))

    async def _fill(self, origin: Origin, entry: Entry, disk: Disk, plan: Plan) -> None:
        needed = max(0, plan.missing - plan.shared)

        def progress(done: int) -> None:
            self._fetching[entry] = (done, max(done, plan.size))
            promise.size = min(needed, max(0, plan.size - done))
            # No room could be set aside for what is of unknown size.
            if done > plan.size and self._cache.room_on(disk) < 0:
                raise self._cache.refusal(done, disk, freeable=done)

        try:
            async with self._cache.room_for(needed, disk) as promise:
                await origin.fill(entry, plan.donors, progress)
        finally:
            self._fetching.pop(entry, None)

    def _order_spare(self, entry: Entry, facts: Facts) -> None:
        if facts.is_large and entry not in self._spares_to_come and not entry.spares():
            self._spares_to_come[entry] = asyncio.create_task(self._make_spare(entry))

    async def _make_spare(self, entry: Entry) -> None:
        try:
            with self._cache.pinned([entry]):
                await on_own_thread(entry.make_spare)
        except OSError as error:
            _log.warning("No spare tree could be made of %s: %s", entry.path, error)
        finally:
            del self._spares_to_come[entry]

    async def take_back(self, job: Job) -> None:
        """Tell an ended process if its inputs were changed, and keep the large ones' trees for the next."""
        for name, loan in job.facts.get("inputs", {}).items():
            entry = Entry(loan["entry"])
            facts = self._cache.facts_of(entry)
            self._cache.note(entry, facts)
            if job.launch.spec.image or "fingerprint" not in loan:
                continue
            tree = f"{job.working_folder}/{name}"
            is_current = facts is not None and facts.fingerprint == loan["fingerprint"]
            if not (facts and is_current and await self._checks.examine(job, entry, facts, tree)):
                job.notice(f"its input {name} was changed while it ran; inputs are read-only, so use a copy")
                continue
            if facts.is_large:
                with suppress(OSError):
                    entry.keep_spare(tree)
            await remove(tree)  # its links would keep an eviction from freeing any room


async def _clear_way(job: Job, name: str) -> str | None:
    """Free an input's name in the working folder, if the node has one. The input wins over the code."""
    if not (folder := job.working_folder):
        return None
    layout.make_folders(folder, os.path.dirname(name), within=job.links_stay_within)
    target = f"{folder}/{name}"
    await remove(target)
    return target


def _make_mount_point(target: str, content: str) -> None:
    """Docker would make it as root, which an agent that is not root might be unable to remove."""
    if os.path.isdir(content):
        os.mkdir(target)
    else:
        open(target, "x").close()
