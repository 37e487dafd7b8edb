"""A model of all that surrounds the scheduler: the cloud, Ray's autoscaler, the agents and the network.

Time is a number and nothing runs in the background, so a test or the simulation decides each step.
"""

import hashlib
import itertools
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from rayfleet.protocol import spending
from rayfleet.protocol.exchange import CloudReport, Machine, MachineOrders, Shortage
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.claims import Claims
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.protocol.messages import AttemptStatus, CardStatus, NodeStatus, Report, StaleSession
from rayfleet_actors.protocol.versions import AGENT_ABILITIES, PROTOCOL
from rigs.catalog import TYPES, cluster_config
from rigs.ray_model import RayModel, carried

BOOT_SECONDS = 5
IDLE_SECONDS = 12


class Nothing:
    """No secrets or code."""

    def missing(self, names):
        return list(names)

    def token_for(self, subject):
        return hashlib.sha256(subject.encode()).hexdigest()

    def has_code(self, digest):
        return False


@dataclass
class Process:
    launch: object
    stopping: bool = False


@dataclass
class Vm:
    """A machine and its agent, which keeps the promises of `messages.Agent`."""

    id: str
    type: object
    launched_at: float
    cards: list
    abilities: tuple = AGENT_ABILITIES
    protocol: int = PROTOCOL
    ray_id: str | None = None  # None until it has joined this head
    alive: bool = True  # in Ray's eyes
    cut_off: bool = False
    stopped: bool = False
    plain_work: bool = False
    idle_since: float = 0.0
    notice: str | None = None
    problem: str | None = None
    fault: str | None = None
    fails_launches: str | None = None  # the cause that it gives
    agent_is_frozen: bool = False
    ignores_orders: bool = False  # as with a frozen supervisor, and an agent that does not notice
    unkillable: set = field(default_factory=set)  # the attempts that no order ends
    disk_mib: int | None = None
    cached: list = field(default_factory=list)
    session: int | None = None
    processes: dict = field(default_factory=dict)
    statuses: dict = field(default_factory=dict)
    unreported: dict = field(default_factory=dict)
    forgotten: set = field(default_factory=set)
    keepsakes: dict = field(default_factory=dict)
    discarded: set = field(default_factory=set)

    @property
    def in_ray(self):
        return self.ray_id is not None and self.alive

    @property
    def booting(self):
        return self.ray_id is None and not self.stopped

    def can_end(self, key):
        return not self.ignores_orders and key not in self.unkillable

    def note(self, status):
        self.statuses[status.key] = self.unreported[status.key] = status

    def end(self, key, outcome="exited", exit_code=0, **more):
        if self.processes.pop(key, None):
            more.setdefault("started_at", self.statuses[key].started_at)
        self.note(AttemptStatus(key, "ended", outcome, exit_code=exit_code, **more))

    def report(self, everything=False):
        statuses = list((self.statuses if everything else self.unreported).values())
        if everything:
            statuses = [replace(status, keepsake=self.keepsakes.get(status.key)) for status in statuses]
        self.unreported = {}
        node = NodeStatus(
            self.type.cpus,
            self.type.memory_mib,
            self.cards,
            problem=self.problem,
            fault=self.fault,
            spot_notice=self.notice,
            data_room_mib=self.disk_mib,
            cached=list(self.cached),
            protocol=self.protocol,
            abilities=self.abilities,
        )
        return Report(statuses, node=node)


class World:
    def __init__(self, types=TYPES, fleet=None, max_workers=3, folder=None):
        self.config = FleetConfig.of(cluster_config(types, fleet, max_workers))
        self.store = Store(folder)
        self.logs = Logs(Path(folder or "/proc/unwritable") / "logs", 2**20)
        self.now = 1000.0
        self.clock_is_set_by = 0.0  # on the head
        self.vms, self.links, self.shortages = {}, {}, {}
        self.ray = RayModel(self.vms.values)
        self.real_card_mib = {}  # by type, where the catalog is wrong
        self.disk_mib = {}  # by type
        self.new_agents_abilities = AGENT_ABILITIES
        self.bad_types = {}  # by type: why each of its new nodes fails every launch
        self.plain_demand = Counter()  # by type: the nodes that plain Ray tasks wait for
        self.capped = {}
        self.cloud_down_until = 0.0
        self.copy = None
        self.report, self.machine_orders = None, MachineOrders()
        self.starts, self.launched, self.successes = Counter(), Counter(), set()
        self._numbers = itertools.count(1)
        self._launch(next(type for type in types if type.head)).ray_id = "ray-head"
        self.restart_scheduler()

    def restart_scheduler(self):
        self.links.clear()
        self.scheduler = self.new_scheduler(code=Nothing())

    def new_scheduler(self, code):
        def new_id():
            return f"id{next(self._numbers)}"

        self.claims = Claims(self.ray)
        clock = Clock(self.wall_time, lambda: self.now)
        return Scheduler(self.config, self.store, self.logs, Nothing(), code, clock, new_id)

    def wall_time(self):
        return self.now + self.clock_is_set_by

    def change_types(self, types):
        self.config = FleetConfig.of(cluster_config(types, self.config.raw["provider"]["fleet"]))
        self.restart_head()

    def restart_head(self):
        """Ray forgets its claims and its workers, which rejoin under new ids."""
        self.ray.restart()
        for vm in self.workers():
            vm.ray_id, vm.session, vm.launched_at = None, None, self.now
        self.restart_scheduler()

    def copy_store(self):
        """Bring the bucket's copy up to date."""
        self.copy = self.store.db.serialize()

    def lose_head(self):
        """Replace the head by one that has only the copy."""
        with closing(sqlite3.connect(":memory:")) as copy:
            copy.deserialize(self.copy)  # not into the store itself, which would crash some SQLite releases
            copy.backup(getattr(self.store.db, "connection", self.store.db))
        self.report = None
        self.restart_head()
        self.scheduler.take_over()

    def workers(self):
        return [vm for vm in self.vms.values() if not vm.type.head]

    def processes(self):
        return [(vm, key) for vm in self.vms.values() for key in vm.processes]

    def _launch(self, type):
        id = f"{type.name}-{next(self._numbers)}"
        sizes = [self.real_card_mib.get(type.name, card.memory_mib) for card in type.cards]
        cards = [CardStatus(f"{id}/{index}", index, "simulated", mib) for index, mib in enumerate(sizes)]
        self.vms[id] = Vm(
            id, type, self.now, cards, self.new_agents_abilities, disk_mib=self.disk_mib.get(type.name)
        )
        self.vms[id].fails_launches = self.bad_types.get(type.name)
        self.launched[type.name] += not type.head
        return self.vms[id]

    def stop(self, vm):
        vm.stopped, vm.ray_id = True, None
        self.switch_off(vm)

    def switch_off(self, vm):
        """End all that runs on a machine, and all that a reboot mends."""
        vm.session = vm.fault = None
        vm.agent_is_frozen = vm.ignores_orders = False
        for key in list(vm.processes):
            vm.end(key, "lost", None)

    def destroy(self, vm):
        del self.vms[vm.id]

    # Ray and the cloud

    def autoscale(self):
        """Do one round of what Ray and the provider do."""
        for vm in self.workers():
            self._join_if_booted(vm)
        waiting = self.ray.place_claims() + self._place_plain_work()
        if self.now < self.cloud_down_until:
            return
        claimed = self.ray.claimed_nodes()
        for vm in self.workers():
            if vm.in_ray and (vm.ray_id in claimed or vm.plain_work):
                vm.idle_since = self.now
            self._end_or_stop_if_due(vm)
        waiting -= Counter(vm.type.name for vm in self.workers() if vm.booting)
        waiting |= self._short_of_min_workers()
        self.capped = {}
        for name in waiting.elements():
            self._rent(self.config.catalog[name])
        self.report = self._list_machines()

    def _place_plain_work(self):
        """Give plain Ray tasks the nodes that no claim has, and count by type those that still wait."""
        claimed = self.ray.claimed_nodes()
        for vm in self.workers():
            is_free = vm.in_ray and vm.ray_id not in claimed and not vm.plain_work
            if is_free and self.plain_demand[vm.type.name]:
                vm.plain_work = True
                self.plain_demand[vm.type.name] -= 1
        return self.plain_demand

    def _spare_workers(self, type):
        """Count the running workers of a type beyond its `min_workers`. Too few give a negative number."""
        return sum(vm.type == type and not vm.stopped for vm in self.workers()) - type.min_workers

    def _short_of_min_workers(self):
        return +Counter({name: -self._spare_workers(type) for name, type in self.config.catalog.items()})

    def _join_if_booted(self, vm):
        can_join = not (vm.cut_off or vm.stopped or vm.in_ray)
        if can_join and self.now - vm.launched_at >= BOOT_SECONDS:
            vm.ray_id = f"ray-{next(self._numbers)}"
            vm.alive = True
            vm.idle_since = self.now

    def _end_or_stop_if_due(self, vm):
        orders = self.machine_orders
        idle = self.now - max(vm.idle_since, vm.launched_at) > IDLE_SECONDS
        late = vm.booting and self.now - vm.launched_at > self.config.settings.join_timeout
        is_needed = vm.type.min_workers > 0 and self._spare_workers(vm.type) <= 0
        if vm.id in orders.terminate or (late and not vm.processes):
            self.destroy(vm)
        elif vm.id in orders.stop:
            self.stop(vm)
        elif idle and not is_needed and vm.id not in orders.busy + orders.resume:
            self.destroy(vm)

    def _list_machines(self):
        machines = [Machine(vm.id, vm.type.name, vm.type.head, vm.stopped) for vm in self.vms.values()]
        shortages = {type: Shortage(cause, self.now + 180) for type, cause in self.shortages.items()}
        return CloudReport(self.now, machines, shortages, capped=self.capped)

    def _read_report(self):
        """Give the provider's report as the head reads it, with its times moved to the head's clock."""
        return self.report and self.report._later_by(self.clock_is_set_by)

    def _rent(self, type):
        running = [vm for vm in self.workers() if not vm.stopped]
        full = (
            len(running) >= self.config.max_workers
            or sum(vm.type == type for vm in running) >= type.max_workers
        )
        if full or type.name in self.shortages:
            return
        billed = Counter(vm.type.name for vm in running)
        cap = self.config.settings.max_hourly_cost
        if refusal := spending.allowance(self.config.catalog, cap, billed, type.name, 1).refusal:
            self.capped[type.name] = refusal
            return
        for vm in self.workers():
            if vm.stopped and vm.type == type and vm.id in self.machine_orders.resume:
                vm.stopped, vm.launched_at = False, self.now
                return
        self._launch(type)

    def tick(self):
        wishes = self.scheduler.claim_wishes()
        assert all(wish.machine or wish.type in self.config.catalog for wish in wishes.values())
        self.scheduler.tick(self.claims.reconcile(wishes), self._read_report())
        self.machine_orders = self.scheduler.for_provider()
        wanted = self.scheduler.agent_wishes()
        for node in [node for node, (wish, _) in self.links.items() if wanted.get(node) != wish]:
            self.break_link(node)

    # The conversation with an agent

    def break_link(self, node):
        if self.links.pop(node, None):
            self.scheduler.detach(node)

    def _reach(self, node, session=None):
        vm = self.vms.get(node)
        if vm is None or vm.cut_off or vm.stopped or vm.agent_is_frozen or session not in (None, vm.session):
            raise StaleSession(node)
        return vm

    def listen(self, node, deliver=None):
        """Attach or poll. `deliver` stands between the agent's report and the scheduler."""
        deliver = deliver or self.scheduler.hear
        try:
            if node in self.links:
                deliver(node, self._reach(node, self.links[node][1]).report(), False)
            elif wish := self.scheduler.agent_wishes().get(node):
                self.ray.start_agent(wish)
                vm = self._reach(node)
                vm.session = next(self._numbers)
                self.links[node] = wish, vm.session
                deliver(node, vm.report(everything=True), True)
        except StaleSession:
            self.break_link(node)

    def send(self, node, deliver=None):
        try:
            if node in self.links and (orders := self.scheduler.take_orders(node)):
                if orders.forget and self.copy:  # as a link does, it first waits for the copy
                    self.copy_store()
                (deliver or self.apply)(node, self.links[node][1], orders)
        except StaleSession:
            self.break_link(node)

    def apply(self, node, session, orders):
        orders = carried(orders)
        vm = self._reach(node, session)
        for launch in orders.launch:
            if launch.key not in vm.statuses and launch.key not in vm.forgotten:
                self._take_launch(vm, launch)
        for key in orders.stop:
            if key in vm.processes:
                vm.processes[key].stopping = True
            elif key not in vm.statuses and key not in vm.forgotten:
                vm.end(key, "stopped", None)
        vm.discarded.update(orders.discard)
        for key in orders.forget:
            assert key not in vm.processes, f"{key} was forgotten while it ran"
            vm.statuses.pop(key, None)
            vm.forgotten.add(key)

    def _take_launch(self, vm, launch):
        if vm.fails_launches:
            vm.keepsakes[launch.key] = launch.keepsake
            vm.end(launch.key, "node_fault", None, reason=vm.fails_launches)
        elif not vm.ignores_orders:
            self.start_process(vm, launch)

    def start_process(self, vm, launch):
        self.starts[launch.key] += 1
        vm.processes[launch.key] = Process(launch)
        vm.keepsakes[launch.key] = launch.keepsake
        vm.note(AttemptStatus(launch.key, "running", started_at=self.now))

    def exit(self, vm, key, code=0, **more):
        if vm.processes[key].stopping:
            vm.end(key, "stopped", 143)
            return
        if code == 0:
            self.successes.add(key.action)
        vm.end(key, more.pop("outcome", "exited"), code, **more)

    # For tests that need no faults

    def run(self, seconds=20):
        """Let time pass, with every message delivered and every order to stop obeyed."""
        for _ in range(seconds):
            self.now += 1
            self.autoscale()
            self.tick()
            for node in sorted({*self.links, *self.vms}):
                self.listen(node)
                self.send(node)
            for vm, key in self.processes():
                if vm.processes[key].stopping and vm.can_end(key):
                    self.exit(vm, key)

    def wait(self, seconds, stride=10):
        """Like `run`, but with a round only every few seconds."""
        for _ in range(seconds // stride):
            self.now += stride - 1
            self.run(1)

    def submit(self, *specs, **keywords):
        return self.scheduler.submit([{"command": "work", **spec} for spec in specs], **keywords)

    def finish(self, id, code=0, **more):
        ((vm, key),) = [(vm, key) for vm, key in self.processes() if key.action == id]
        self.exit(vm, key, code, **more)
        self.run(3)

    def launch_of(self, id):
        return next(vm.processes[key].launch for vm, key in self.processes() if key.action == id)

    def states(self, *ids):
        return [self.scheduler.state(id)[0] for id in ids]
