"""The part of the agents that saves outputs: offer, put, commit and `save_snapshot`, one step at a time."""

import itertools
from dataclasses import dataclass
from functools import partial

from rayfleet.errors import FleetError, NotFound, Unavailable
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.protocol.messages import AttemptStatus
from rigs.simulation.storage import some_tree


class GivenUp(FleetError):
    """The scheduler knows no such attempt."""


@dataclass
class Job:
    """An attempt on its node."""

    vm: object
    launch: object
    outputs: object  # the tree that its folder has now, if any
    least_size: int  # that its outputs have had
    saved: object = None  # the tree that it takes the head to have
    has_announced: bool = False  # a snapshot, which may have replaced the one that it began with
    saving: object = None
    exit_code: int | None = None
    unsaved_until: float | None = None

    @property
    def key(self):
        return self.launch.key


class Agents:
    def __init__(self, world, record):
        self.world = world
        self.dice = world.dice
        self.record = record
        self._jobs = {}  # by machine and attempt
        self._sequence = itertools.count(1)
        self._sent = []  # calls that may arrive again, each with its machine
        self._announced = []  # the same for `save_snapshot`, where it matters most

    def jobs(self):
        """List those that are still there. The saves of the others break off."""
        for name, job in list(self._jobs.items()):
            if job.vm.id not in self.world.vms or job.key not in job.vm.processes:
                self._break_off(job)
                del self._jobs[name]
        return list(self._jobs.values())

    def start(self, vm, launch):
        restored = self.world.trees[launch.snapshot.tree] if launch.snapshot else None
        job = Job(vm, launch, restored, restored.size if restored else 0, saved=restored)
        self._jobs[vm.id, launch.key] = job
        self.record.counts["starts from a snapshot"] += restored is not None
        self.record.counts["starts with inputs"] += bool(launch.inputs)

    def exit(self, vm, key, code):
        job = self._jobs[vm.id, key]
        if job.exit_code is None:
            self._break_off(job)
            self._work(job)
            job.exit_code = code
            self.record.failures[key.action] += code != 0 and key not in self.record.bereaved
        self._finish(job)

    def die(self, vm):
        for job in self.jobs():
            if job.vm is vm:
                self._break_off(job)

    def _break_off(self, job):
        if job.saving:
            job.saving.cancel()
        job.saving = None

    def _work(self, job):
        if job.launch.spec.outputs:
            job.outputs = some_tree(self.dice, after=job.outputs)
            job.least_size = min(job.least_size, job.outputs.size)

    # Steps.

    def save_or_retry(self):
        job = self.dice.one_of(job for job in self.jobs() if job.launch.spec.outputs)
        if job and job.exit_code is not None:
            self._finish(job)
        elif job and (job.saving is None or job.saving.done()):
            self._work(job)
            job.saving = self.world.loop.start(self._save(job))

    def late_call_arrives(self):
        """A call is repeated, or was held up. Its attempt may be long over."""
        if calls := self.dice.choice([self._sent, self._announced]):
            vm, library, work = self.dice.choice(calls)
            if vm.id in self.world.vms or library is self.world.library:
                self.world.on_head(work)

    # Saving.

    def _finish(self, job):
        if job.outputs is None:
            self.world.end_attempt(job.vm, job.key, job.exit_code)
        elif job.saving is None or job.saving.done():
            job.saving = self.world.loop.start(self._save_last(job))

    async def _save_last(self, job):
        try:
            await self._save(job)
        except Unavailable:
            pass  # a scheduler that is away refuses nothing
        except GivenUp:
            self._give_up(job)
        except FleetError as error:
            self._hold(job, error)
        else:
            self.world.end_attempt(job.vm, job.key, job.exit_code)

    def _hold(self, job, error):
        now = self.world.now
        if job.unsaved_until is None:
            job.unsaved_until = now + self.world.config.settings.retention.unsaved
            self.record.counts[f"last saves held by {type(error).__name__}"] += 1
        if now >= job.unsaved_until or job.key in job.vm.discarded:
            self._give_up(job)
            return
        started_at = job.vm.statuses[job.key].started_at
        job.vm.note(AttemptStatus(job.key, "running", started_at=started_at, unsaved_until=job.unsaved_until))

    def _give_up(self, job):
        self.record.failures[job.key.action] += 1
        self.world.end_attempt(job.vm, job.key, job.exit_code or 1, outputs_lost=True)

    async def _save(self, job):
        tree = job.outputs
        known = job.saved.sizes.keys() - {job.saved.manifest} if job.saved else ()
        job.saved = None  # after a failure it offers everything
        await self.world.upload(tree, lambda work: self._ask(job.vm, work), known)
        snapshot = Snapshot(
            tree.id,
            tree.size,
            files=len(tree.contents),
            attempt=job.key.number,
            taken_at=self.world.now,
            sequence=next(self._sequence),
            final=job.exit_code is not None,
        )
        job.has_announced = True
        announce = partial(self._save_snapshot, job.key, snapshot)
        self._announced.append((job.vm, self.world.library, announce))
        try:
            await self._ask(job.vm, announce)
        except NotFound:
            raise GivenUp from None
        job.saved = tree

    async def _save_snapshot(self, key, snapshot, library):
        """Runs on the head. The save of an attempt that has a successor promises nothing."""
        sql = "SELECT 1 FROM attempts WHERE action = ? AND number > ?"
        has_successor = bool(self.world.store.rows(sql, key))
        self.record.counts["saves of stale attempts"] += has_successor
        await library.save_snapshot(key, snapshot)
        if not has_successor:
            self.record.acknowledge(key.action, snapshot)
            self.record.counts["snapshots acknowledged"] += 1

    async def _ask(self, vm, work):
        await self.world.loop.pause()
        if vm.cut_off or vm.agent_is_frozen:
            raise Unavailable("The node is cut off.")
        if self.world.mishap(0.3):
            self._sent.append((vm, self.world.library, work))
        return await self.world.ask(work)
