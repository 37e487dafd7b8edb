"""Faults that never heal by themselves: bad nodes, frozen parts, a set clock, an action that kills nodes."""

from rigs.simulation.record import KILLER

READ_ONLY = "its disk is read-only"


class Troubles:
    def __init__(self, world, record, agents):
        self.world = world
        self.dice = world.dice
        self.record = record
        self.agents = agents

    def node_goes_bad(self):
        vm = self.dice.one_of(vm for vm in self.world.workers() if not vm.stopped)
        if vm is None:
            return
        trouble = self.dice.choice(
            [
                self._fails_every_launch,
                self._disk_fills,
                self._agent_freezes,
                self._supervisor_freezes,
                self._process_cannot_die,
            ]
        )
        trouble(vm)

    def _fails_every_launch(self, vm):
        vm.fails_launches = READ_ONLY
        self.record.counts["nodes that fail every launch"] += 1

    def _disk_fills(self, vm):
        vm.problem = vm.fails_launches = "its disk is full"
        self.record.counts["full disks of nodes"] += 1

    def _agent_freezes(self, vm):
        vm.agent_is_frozen = True
        self.agents.die(vm)
        self.record.troubled.add(vm.id)
        self.record.counts["frozen agents"] += 1

    def _supervisor_freezes(self, vm):
        vm.ignores_orders = True
        self.record.troubled.add(vm.id)
        self.record.counts["frozen supervisors"] += 1

    def _process_cannot_die(self, vm):
        if key := self.dice.one_of(vm.processes):
            vm.unkillable.add(key)
            self.record.troubled.add(vm.id)
            self.record.counts["unkillable processes"] += 1

    def try_to_end(self, vm, key, code=0):
        """End a process as far as it can be. Some agents give up on one that does not die, and some wait."""
        if vm.id not in self.world.vms or key not in vm.processes:
            return
        if key.action == KILLER and not vm.processes[key].stopping:
            self._kill_node_or_supervisor(vm)
        elif vm.can_end(key):
            self.world.exit(vm, key, code)
        elif vm.processes[key].stopping and key in vm.unkillable and key.number % 2:
            vm.fault = "a process has survived KILL"
            vm.unkillable.remove(key)
            self.world.exit(vm, key, code)

    def _kill_node_or_supervisor(self, vm):
        self.record.kills.append(self.world.now)
        self.record.counts["nodes or supervisors killed by an action"] += 1
        if self.dice.chance(0.5):
            self.lose(vm)
        else:
            self.world.switch_off(vm)
        self.agents.jobs()

    def member_loses_its_node(self):
        members = (vm for vm, key in self.world.processes() if vm.processes[key].launch.spec.group)
        if vm := self.dice.one_of(members):
            self.lose(vm)
            self.agents.jobs()

    def lose(self, vm):
        """Destroy a machine. The peers of its groups' members will fail for want of them."""
        groups = {process.launch.spec.group for process in vm.processes.values()} - {None}
        self.world.destroy(vm)
        for other, key in self.world.processes():
            if other.processes[key].launch.spec.group in groups and other.can_end(key):
                self.record.counts["members that failed for a lost peer"] += 1
                self.record.bereaved.add(key)
                self.world.exit(other, key, 1)

    def type_goes_bad(self):
        self.world.bad_types["small"] = READ_ONLY

    def clock_is_set(self):
        self.world.clock_is_set_by += self.dice.choice([-900, 900])
        self.record.counts["steps of the clock"] += 1

    def plain_ray_work_comes_or_goes(self):
        if self.dice.chance(0.6):
            self.world.plain_demand[self.dice.choice(["big", "big", "spot"])] += 1
        else:
            self.end_plain_ray_work()

    def end_plain_ray_work(self):
        self.world.plain_demand.clear()
        for vm in self.world.workers():
            vm.plain_work = False
