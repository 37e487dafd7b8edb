"""What Ray and the cloud last said of the machines, and which types have given useless nodes."""

import math
from collections import Counter

from rayfleet.planning.pricing.faults import pause_after
from rayfleet.protocol.exchange import CloudReport, Machine, Shortage
from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.head.scheduler.cluster import ClusterView, PlacedClaim, RayNode
from rayfleet_actors.head.store.node_records import NodeRecord


class Sightings:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.ray_nodes: dict[str, RayNode] = {}  # by machine
        self.claims: dict[str, PlacedClaim] = {}
        self.cloud: CloudReport | None = None
        self.machines: dict[str, Machine] = {}
        # By type: the steady time when a machine was last seen on its way.
        self.booting_at: dict[str, float] = {}
        self._paused: dict[str, Shortage] = {}  # for their useless nodes, until a steady time
        self._bad_nodes: Counter[str] = Counter()  # by type, in a row
        self._pauses: Counter[str] = Counter()  # likewise
        self.with_older_agents: set[str] = set()  # the paused types whose idle machines are no use either
        self._by_ray_id: dict[str, RayNode] = {}  # the live ones
        self._before_stop: set[str] = set()  # Ray ids from before their machines were stopped

    def take(self, view: ClusterView, cloud: CloudReport | None) -> None:
        self.claims = view.claims
        self.cloud = cloud
        self.machines = {machine.id: machine for machine in cloud.machines} if cloud else {}
        self.ray_nodes = self._present_ray_nodes(view.nodes)
        self._by_ray_id = {node.ray_id: node for node in self.ray_nodes.values() if node.alive}
        for machine in self.machines.values():
            if not machine.stopped and machine.id not in self.ray_nodes:
                self.booting_at[machine.type] = self._clock.steady()

    def _present_ray_nodes(self, listed: list[RayNode]) -> dict[str, RayNode]:
        """Pick one entry for each machine, a live one if there is any."""
        # Ray goes on listing a stopped machine as dead, which would hide that it is booting again.
        stopped = {machine.id for machine in self.machines.values() if machine.stopped}
        self._before_stop = {
            node.ray_id
            for node in listed
            if node.ray_id in self._before_stop or (node.machine in stopped and not node.alive)
        }
        present = (node for node in listed if node.ray_id not in self._before_stop)
        return {node.machine: node for node in sorted(present, key=lambda node: node.alive)}

    def note_bad_node(self, type: str, fault: str, pause_at_once: bool = False) -> None:
        """Pause a type at its second bad node in a row, or the fleet would replace nodes for ever."""
        self._bad_nodes[type] += 1
        now = self._clock.steady()
        is_paused = type in self._paused and self._paused[type].until > now
        if is_paused or not (pause_at_once or self._bad_nodes[type] > 1):
            return  # if it is paused, this node was rented before that
        self._pauses[type] += 1
        cause = f"the last node was ended, as it was faulty: {fault}"
        self._paused[type] = Shortage(cause, now + pause_after(self._pauses[type]))

    def note_sound_node(self, type: str) -> None:
        del self._bad_nodes[type], self._pauses[type]
        if type not in self.with_older_agents:
            self._paused.pop(type, None)

    def note_older_agent(self, type: str, cause: str) -> None:
        """Rent no more of a type, as its new nodes come with an agent that cannot do what is ordered."""
        self._paused[type] = Shortage(cause, until=math.inf)
        self.with_older_agents.add(type)

    def shortages(self) -> dict[str, str]:
        """Say, by type, why none can be launched at present."""
        now = self._clock.steady()
        causes = {type: pause.cause for type, pause in self._paused.items() if pause.until > now}
        in_cloud = self.cloud.shortages if self.cloud else {}
        return causes | {type: each.cause for type, each in in_cloud.items() if each.until > self._clock()}

    def refusals(self) -> dict[str, str]:
        """Add to the shortages, for people, the launches that `max_hourly_cost` has just refused."""
        capped = self.cloud.capped if self.cloud else {}
        return capped | self.shortages()

    def host_of_claim(self, node: NodeRecord) -> RayNode | None:
        """Find the live Ray node on which this node's claim is placed."""
        placed = self.claims.get(node.claim)
        return self._by_ray_id.get(placed.ray_id) if placed else None

    def is_gone(self, node: NodeRecord) -> bool:
        return self._listed_since_change(node) and node.machine not in self.machines

    def is_stopped(self, node: NodeRecord) -> bool:
        machine = self.machines.get(node.machine or "")
        return self._listed_since_change(node) and machine is not None and machine.stopped

    def _listed_since_change(self, node: NodeRecord) -> bool:
        return self.has_listing_since(self.entered_at(node))

    def has_listing_since(self, steady: float) -> bool:
        return self.cloud is not None and self._clock.steady_at(self.cloud.listed_at) > steady

    def entered_at(self, node: NodeRecord) -> float:
        """Give the steady time when a node entered its phase, or when this scheduler first saw it there."""
        return self._clock.started_at("phase", node.key, node.since)
