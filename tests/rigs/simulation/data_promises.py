"""What the head promises of snapshots, inputs, removals and disks."""

import json
import sqlite3
from contextlib import closing

from rayfleet.specs.units import MIB
from rayfleet_actors.head.artifacts.layout import object_name
from rigs.simulation.record import order_of

_SNAPSHOTS = "SELECT action, tree, record ->> 'attempt', record ->> 'sequence' FROM snapshots"
_NAMED_TREES = "SELECT tree FROM snapshots UNION SELECT tree FROM inputs WHERE tree NOT NULL"


class DataPromises:
    def __init__(self, world, record, agents):
        self.world = world
        self.record = record
        self.agents = agents
        self._ended_at = {}  # of each action, when the store was last looked at

    def check(self):
        self._check_removals()
        self._check_snapshots()
        listed = {id for (id,) in self.world.store.rows("SELECT id FROM trees")}
        for (tree,) in self.world.store.rows(_NAMED_TREES):
            assert self._is_whole(tree, listed), "a tree that an action names is torn"
        for job in self.agents.jobs():
            self._check_job(job, listed)

    def _is_whole(self, tree, listed):
        return tree in listed and self.world.trees[tree].keys <= self.world.objects.sizes.keys()

    def _check_snapshots(self):
        stored = {action: rest for action, *rest in self.world.store.rows(_SNAPSHOTS)}
        for action, acknowledged in self.record.snapshots.items():
            assert action in stored, f"the snapshot of {action} is lost"
            tree, *order = stored[action]
            assert _is_no_older(tree, tuple(order), acknowledged), f"the snapshot of {action} has gone back"

    def _check_job(self, job, listed):
        launch = job.launch
        for each in launch.inputs:
            assert self._is_whole(each.tree, listed), f"an input of {job.key} is torn"
        if launch.snapshot and not job.has_announced:
            assert self._is_whole(launch.snapshot.tree, listed), f"what {job.key} starts from is torn"

    def check_launch(self, vm, launch):
        if acknowledged := self.record.snapshots.get(launch.key.action):
            given = launch.snapshot
            is_latest = given and _is_no_older(given.tree, order_of(given), acknowledged)
            assert is_latest, f"{launch.key} does not start from the latest snapshot"
        self._check_disk(vm)

    def _check_disk(self, vm):
        """Outputs are booked at their size when they were placed; nobody knows how they will grow."""
        jobs = [job for job in self.agents.jobs() if job.vm is vm]
        inputs = {each.tree for job in jobs for each in job.launch.inputs}
        taken = sum(self.world.trees[tree].size for tree in inputs) + sum(job.least_size for job in jobs)
        assert vm.disk_mib is None or taken <= vm.disk_mib * MIB, f"the disk of {vm.id} is overbooked"

    def check_release(self, vm):
        """Only a machine that has seemed dead may be ended with an attempt on it."""
        has_unsaved = any(process.launch.spec.outputs for process in vm.processes.values())
        assert not has_unsaved or vm.id in self.record.troubled, f"{vm.id} is released with unsaved outputs"

    def check_deletion(self, keys):
        """The head could be lost at this very moment, so its copy must not count on these objects."""
        if not self.world.has_bucket:
            return
        with closing(sqlite3.connect(":memory:")) as copy:
            copy.deserialize(self.world.copy)
            present = copy.execute("SELECT name FROM objects WHERE state = 'present'").fetchall()
        counted_on = {object_name(name) for (name,) in present}
        assert counted_on.isdisjoint(keys), "an object is deleted that the copy takes to be there"

    def _check_removals(self):
        ended_at = dict(self.world.store.rows("SELECT id, ended_at FROM actions"))
        for id in self._ended_at.keys() - ended_at.keys():
            cause = self._cause_of_removal(id)
            assert cause, f"{id} was removed unasked and unannounced"
            self.record.counts[f"actions removed {cause}"] += 1
            self.record.forget(id)
            self.record.removed.add(id)
        self.record.removed -= ended_at.keys()  # the copy may not have heard of a removal
        self._ended_at = ended_at

    def look_at_restored_store(self):
        self._ended_at = {}

    def _cause_of_removal(self, id):
        retention = self.world.config.settings.retention
        ended_at = self._ended_at[id]
        if ended_at is None:
            return None
        if ended_at < self.world.wall_time() - retention.age:
            return "for age"
        sql = "SELECT data FROM events WHERE type = 'action.removed' AND subject = ?"
        causes = {json.loads(data)["cause"] for (data,) in self.world.store.rows(sql, (id,))}
        if "requested" in causes and id in self.record.asked_to_remove:
            return "on request"
        return "for room" if "retention_size" in causes and retention.size else None

    def check_nothing_is_left_over(self):
        world = self.world
        named = [world.trees[tree].keys for (tree,) in world.store.rows(_NAMED_TREES)]
        left = world.objects.sizes.keys() - set().union(*named)
        assert not left, f"{len(left)} objects that nothing names are left in storage"
        assert world.library.usage().kept == sum(world.objects.sizes.values()), "the usage is miscounted"


def _is_no_older(tree, order, acknowledged):
    if order == order_of(acknowledged):
        return tree == acknowledged.tree
    return order > order_of(acknowledged)
