"""What users do: upload, submit, stop, restart, remove, and begin a shutdown."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from rayfleet.errors import Conflict, InvalidInput, NotFound
from rayfleet.protocol.spending import hourly_cost
from rayfleet.protocol.views import ENDED_STATES
from rayfleet_actors.head.store.families import parts_of
from rigs.simulation.record import KILLER
from rigs.simulation.storage import some_tree

_REFUSALS = (Conflict, InvalidInput, NotFound)
_WAITING_FOR_WHOLE_NODES = """
    SELECT id, spec ->> 'nodes' FROM actions
    WHERE state = 'pending' AND parent IS NULL AND spec ->> 'gpus' = 'all' AND spec ->> 'nodes' > 1
"""


class Users:
    def __init__(self, world, record):
        self.world = world
        self.dice = world.dice
        self.record = record
        self._batches = []

    def submit(self):
        dice = self.dice
        if self._batches and dice.chance(0.15):
            self._repeat(dice.choice(self._batches))
            return
        number = len(self._batches)
        group = f"g{number}" if dice.chance(0.15) else None
        count = 2 if group else dice.randint(1, 3)
        specs = [self._spec(f"a{number}-{index}", group) for index in range(count)]
        self._batches.append(specs)
        if dice.chance(0.3):
            self.world.loop.start(self._upload_and_send(specs))
        else:
            self._send(specs)

    def submit_one(self, **fields):
        id = f"a{len(self._batches)}"
        self._batches.append([self._spec(id, group=None) | {"labels": {"team": id}} | fields])
        self._send(self._batches[-1])

    def submit_killer(self):
        if KILLER not in (*self.record.accepted, *self.record.removed):
            self._send([{"id": KILLER, "gpu_memory": "2GiB", "resume_from": None}])

    def submit_pair(self):
        """Submit a group whose members need a node each."""
        name = f"pair{len(self._batches)}"
        member = {"group": name, "gpus": 2, "resume_from": None}
        self._batches.append([member | {"id": f"{name}-{rank}"} for rank in range(2)])
        self._send(self._batches[-1])

    def _repeat(self, specs):
        """A client repeats a request whose answer it missed. It does so long before any removal."""
        if not any(spec["id"] in self.record.removed for spec in specs):
            self._send(specs)

    async def _upload_and_send(self, specs):
        tree = some_tree(self.dice)
        if not await self.world.ask(lambda library: library.find_tree(tree.id)):
            await self.world.upload(tree, self.world.ask)
        await self.world.loop.pause()
        if not any(spec["id"] in (*self.record.accepted, *self.record.removed) for spec in specs):
            for spec in specs:
                spec["inputs"]["corpus"] = f"tree:{tree.id}"
            self._send(specs)

    def _send(self, specs):
        stored = {id for (id,) in self.world.store.rows("SELECT id FROM actions")}
        with suppress(*_REFUSALS):
            for id, spec in zip(self.world.submit(*specs), specs, strict=True):
                self.record.accept(id)
                source = self.record.snapshots.get(spec["resume_from"])
                if source and id not in stored:
                    given = self.world.library.snapshot(spec["resume_from"])
                    self.record.acknowledge(id, replace(given, attempt=0, sequence=0))

    def _spec(self, id, group):
        dice = self.dice
        slice = {"gpu_memory": f"{dice.randint(1, 22)}GiB", "profile": "train"}
        auto = {"gpu_memory": "auto", "gpus": "all", "name": "auto"}
        size = dice.choice([slice] * 10 + [{"gpus": dice.choice([1, 2])}, {}] * 2 + [auto])
        dependency = dice.one_of(self.record.accepted) if dice.chance(0.1) else None
        source = dice.one_of(self.record.snapshots or self.record.accepted) if dice.chance(0.15) else None
        return size | {
            "id": id,
            "group": group,
            "retries": dice.choice([0, 0, 2]),
            "priority": dice.choice([0, 0, 5]),
            "preemptible": dice.chance(0.4),
            "on_node_loss": "fail" if dice.chance(0.1) else "requeue",
            "after": [dependency] if dependency else [],
            "inputs": {"tokens": f"action:{source}"} if source else {},
            "outputs": ["out"] if dice.chance(0.6) else [],
            "resume_from": dice.one_of(self.record.snapshots) if dice.chance(0.15) else None,
        }

    def step_in(self):
        dice = self.dice
        scheduler = self.world.scheduler
        vm = dice.one_of(self.world.workers())
        action = dice.one_of(self.record.snapshots if dice.chance(0.5) else self.record.accepted)
        with suppress(*_REFUSALS):
            if vm and dice.chance(0.25):
                scheduler.operate_node(dice.choice(["drain", "restart"]), vm.id)
            elif dice.chance(0.12):
                scheduler.add_node(dice.choice(["small", "big"]), keep_for=30)
            elif action and dice.chance(0.4):
                scheduler.stop(action, discard_outputs=dice.chance(0.2))
            elif action:
                scheduler.restart(action, downstream=dice.chance(0.5))

    def delete_node(self):
        """Whatever a listed worker is doing, its deletion is never refused."""
        listed = [view["id"] for view in self.world.scheduler.nodes() if not view["head"]]
        if id := self.dice.one_of(listed):
            force = self.dice.chance(0.5)
            self.world.scheduler.operate_node("delete", id, force)
            self.record.deleted.add(id)
            if force:
                self.record.forced.add(id)
                self.record.troubled.add(id)
                self.record.counts["nodes deleted by force"] += 1

    def clear_up(self):
        """Stop the actions that would never end, and delete the machines that were left stopped."""
        scheduler = self.world.scheduler
        for vm, key in self.world.processes():
            if not (vm.can_end(key) or vm.processes[key].stopping):
                with suppress(NotFound):
                    scheduler.stop(key.action)
        for view in scheduler.nodes():
            if view["state"] == "stopped":
                scheduler.operate_node("delete", view["id"])

    def give_up_on_what_needs_a_bad_type(self):
        """Stop ranks that take a node each, and are more than the sound nodes that the cap allows."""
        world = self.world
        config = world.config
        sound = [type for type in config.catalog.values() if type.name not in world.bad_types]
        costs = sorted(
            hourly_cost(config.catalog, {type.name: 1}) for type in sound for _ in range(type.max_workers)
        )
        cap = config.settings.max_hourly_cost or math.inf
        most_nodes = sum(total <= cap for total in accumulate(costs))
        for id, nodes in world.store.rows(_WAITING_FOR_WHOLE_NODES):
            if nodes > most_nodes and "cannot be launched" in world.scheduler.action(id)["reason"]:
                world.scheduler.stop(id)

    def remove(self):
        """Ask to remove an action, which mostly is one that has ended."""
        rows = self.world.store.rows("SELECT id, state, group_id FROM actions ORDER BY seq")
        chosen = self.dice.one_of(row for row in rows if row[1] in ENDED_STATES or self.dice.chance(0.1))
        if chosen:
            id, _, group = chosen
            ids = [other for other, _, others_group in rows if group and others_group == group] or [id]
            self.record.asked_to_remove.update(ids)
            self.record.asked_to_remove.update(parts_of(self.world.store, id))
            self.world.on_head(lambda library: library.remove(ids))

    def begin_or_give_up_shutdown(self):
        scheduler = self.world.scheduler
        if self.dice.chance(0.15):
            scheduler.shut_down()
        else:
            scheduler.reopen()
