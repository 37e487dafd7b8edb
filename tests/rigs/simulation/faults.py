"""What goes wrong: messages, the head, its disk, nodes and the cloud."""

import math
import sqlite3
from contextlib import suppress

from rayfleet.specs.units import MIB
from rayfleet_actors.protocol.messages import StaleSession

_NODE_FAULTS = ("agent dies", "vanishes", "is cut off", "heals", "heals", "notice", "reboots")


class FailingDisk:
    """Stands in for the store's connection, and fails one statement when told to."""

    def __init__(self, connection):
        self.connection = connection
        self.writes_left = None

    def __getattr__(self, name):
        return getattr(self.connection, name)

    def execute(self, sql, values=()):
        if self.writes_left is not None and not sql.lstrip().startswith(("SELECT", "ROLLBACK")):
            self.writes_left -= 1
            if self.writes_left < 0:
                self.writes_left = None
                raise sqlite3.OperationalError("database or disk is full")
        return self.connection.execute(sql, values)


class Faults:
    def __init__(self, world, record, agents, troubles):
        self.world = world
        self.dice = world.dice
        self.record = record
        self.agents = agents
        self.troubles = troubles
        self._orders_in_flight = []

    def _some_node(self):
        return self.dice.choice(sorted({*self.world.links, *self.world.vms}))

    def listen(self):
        def deliver(node, report, attaching):
            if self.dice.chance(0.08):
                raise StaleSession("the report was lost")
            self.world.scheduler.hear(node, report, attaching)
            if self.dice.chance(0.1):
                self.world.scheduler.hear(node, report)

        self.world.listen(self._some_node(), deliver)

    def send(self):
        def deliver(*message):
            if self.dice.chance(0.2):
                self._orders_in_flight.append(message)
            if self.dice.chance(0.1):
                raise StaleSession("the orders were lost")
            self.world.apply(*message)
            if self.dice.chance(0.08):
                raise StaleSession("their answer was lost")

        self.world.send(self._some_node(), deliver)

    def late_orders_arrive(self):
        if self._orders_in_flight:
            with suppress(StaleSession):
                self.world.apply(*self.dice.choice(self._orders_in_flight))

    def crash(self):
        if self.dice.chance(0.25):
            self.world.restart_head()
        else:
            self.world.restart_scheduler()

    def head_is_lost(self):
        """What was accepted since the last copy may be lost, unless a node that is left has started it."""
        world = self.world
        world.disk.writes_left = None
        world.lose_head()
        self._forget_uncopied_actions()
        self._forget_uncopied_requests()
        witnesses = self.record.only_witnesses
        attempts = set(world.store.rows("SELECT action, number FROM attempts"))
        for vm in world.vms.values():
            witnesses |= {key: vm.id for key in vm.keepsakes if key not in attempts}
        for key in list(world.starts):
            if key not in attempts and key not in witnesses:
                del world.starts[key]

    def _forget_uncopied_actions(self):
        """One that has saved a snapshot of its own is not excused."""
        copied = {id for (id,) in self.world.store.rows("SELECT id FROM actions")}
        for id in [id for id in self.record.accepted if id not in copied]:
            snapshot = self.record.snapshots.get(id)
            if snapshot is None or snapshot.attempt == 0:
                self.record.forget(id)

    def _forget_uncopied_requests(self):
        """The copy may lack a deletion, or the placement of the peer that a member has failed for."""
        self.record.deleted.clear()
        self.record.forced.clear()
        self.record.failures.update(key.action for key in self.record.bereaved)

    def write_fails(self):
        self.world.disk.writes_left = self.dice.randint(0, 8)

    def room_on_head_changes(self):
        self.world.objects.room = self.dice.choice([0, 25 * MIB, math.inf, math.inf])

    def node_fault(self):
        vm = self.dice.one_of(self.world.workers())
        if vm is None:
            return
        fault = self.dice.choice(_NODE_FAULTS)
        if fault == "agent dies":
            vm.session = None
            vm.agent_is_frozen = False
            self.agents.die(vm)
        elif fault == "vanishes":
            self.troubles.lose(vm)
        elif fault == "is cut off":
            vm.cut_off = True
            vm.alive = False
            self.record.troubled.add(vm.id)
        elif fault == "heals":
            vm.cut_off = False
        elif fault == "notice":
            vm.notice = "terminate" if vm.type.spot else None
        else:
            self._reboot(vm)
        self.agents.jobs()

    def _reboot(self, vm):
        vm.alive = False
        self.record.troubled.add(vm.id)
        self.world.switch_off(vm)

    def cloud_fault(self):
        world = self.world
        if self.dice.chance(0.5):
            world.shortages = {self.dice.choice(["small", "spot", "big"]): "no capacity"}
        elif world.now > world.cloud_down_until + 60:
            # Shorter than lost_node_timeout, past which the promise of one attempt at a time ends.
            world.cloud_down_until = world.now + 40

    def end(self):
        world = self.world
        world.is_calm = True
        world.disk.writes_left = None
        world.objects.room = math.inf
        world.shortages = {}
        self.troubles.end_plain_ray_work()
