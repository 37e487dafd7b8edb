"""What Ray and the cloud last said of the machines."""

from collections.abc import Callable

from rayfleet.protocol.exchange import CloudReport, Machine, Shortage
from rayfleet_actors.head.scheduler.cluster import ClusterView, PlacedClaim, RayNode
from rayfleet_actors.head.store.records import NodeRecord


class Sightings:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._now = clock
        self.ray_nodes: dict[str, RayNode] = {}  # by machine
        self.claims: dict[str, PlacedClaim] = {}
        self.cloud: CloudReport | None = None
        self.machines: dict[str, Machine] = {}
        self.booting_at: dict[str, float] = {}  # by type: when a machine was last seen on its way
        self.paused: dict[str, Shortage] = {}  # the types whose last node had a useless agent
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
                self.booting_at[machine.type] = self._now()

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

    def shortages(self) -> dict[str, str]:
        """Say, by type, why none can be launched at present."""
        known = self.paused | (self.cloud.shortages if self.cloud else {})
        return {type: shortage.cause for type, shortage in known.items() if shortage.until > self._now()}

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
        return self.cloud is not None and self.cloud.listed_at > node.since
