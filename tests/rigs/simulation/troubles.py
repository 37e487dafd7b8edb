"""Faults that never heal by themselves: bad nodes, frozen parts, a set clock, an action that kills nodes."""

from rigs.simulation.record import KILLER

READ_ONLY = "its disk is read-only"


class Troubles:
    def __init__(self, world, record, agents):
        self.world = world
        self.dice = world.dice
        self.record = record
        self.agents = agents

    def weights(self):
        return {
            self.node_fails_every_launch: 0.3,
            self.disk_of_node_fills: 0.3,
            self.agent_freezes: 0.3,
            self.supervisor_freezes: 0.3,
            self.process_cannot_die: 0.6,
            self.member_loses_its_node: 4,
            self.clock_is_set: 0.4,
        }

    def _afflict(self, trouble):
        """Choose a worker, a busy one if there is any, and count its trouble."""
        running = [vm for vm in self.world.workers() if not vm.stopped]
        vm = self.dice.one_of([vm for vm in running if vm.processes] or running)
        self.record.counts[trouble] += vm is not None
        return vm

    def node_fails_every_launch(self):
        if vm := self._afflict("nodes that fail every launch"):
            vm.fails_launches = READ_ONLY

    def disk_of_node_fills(self):
        if vm := self._afflict("full disks of nodes"):
            vm.problem = vm.fails_launches = "its disk is full"

    def agent_freezes(self):
        if vm := self._afflict("frozen agents"):
            vm.agent_is_frozen = True
            self.agents.die(vm)
            self.record.troubled.add(vm.id)

    def supervisor_freezes(self):
        if vm := self._afflict("frozen supervisors"):
            vm.ignores_orders = True
            self.record.troubled.add(vm.id)

    def process_cannot_die(self):
        if process := self.dice.one_of(self.world.processes()):
            vm, key = process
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
                self.world.listen(other.id)  # before Ray or the cloud have noticed

    def type_goes_bad(self):
        self.world.bad_types["small"] = READ_ONLY

    def clock_is_set(self):
        self.world.clock_is_set_by += self.dice.choice([-900, 900])
        self.record.counts["steps of the clock"] += 1

    def plain_ray_work_comes_or_goes(self):
        if self.dice.chance(0.6):
            self.world.plain_demand.update(["big", "spot", "spot"])
        else:
            self.end_plain_ray_work()

    def end_plain_ray_work(self):
        self.world.plain_demand.clear()
        for vm in self.world.workers():
            vm.plain_work = False
