"""What Ray does with claims, for the rigs that run without it.

A machine is anything with `id`, `type.name`, `ray_id`, `alive` and `plain_work`.
"""

from collections import Counter

from rayfleet_actors.head.scheduler.cluster import ClusterView, PlacedClaim, RayNode


class RayModel:
    def __init__(self, machines):
        self._machines = machines  # gives those that exist now
        self._claims = {}  # by name: its wish, and the Ray id of its node
        self._dead_nodes = []  # Ray goes on listing them

    def restart(self):
        self._claims.clear()

    def note_death(self, machine):
        self._dead_nodes.append(RayNode(machine.ray_id, machine.id, machine.type.name, "10.0.0.1", False))

    def claimed_nodes(self):
        return {ray_id for _, ray_id in self._claims.values()}

    def place_claims(self):
        """Place each claim that has no live node, and count by type those that need a new machine."""
        up = {each.ray_id: each for each in self._machines() if each.ray_id and each.alive}
        waiting = Counter()
        for name, (wish, ray_id) in self._claims.items():
            if ray_id not in up:
                host = self._free_host(wish, up.values())
                self._claims[name] = wish, host
                waiting[wish.type] += host is None and wish.machine is None
        return waiting

    def _free_host(self, wish, machines):
        taken = self.claimed_nodes()
        suitable = [
            each for each in machines if each.type.name == wish.type and wish.machine in (None, each.id)
        ]
        return next(
            (each.ray_id for each in suitable if each.ray_id not in taken and not each.plain_work), None
        )

    def reconcile(self, wishes):
        self._claims = {name: self._claims.get(name, (wish, None)) for name, wish in wishes.items()}
        nodes = [
            RayNode(each.ray_id, each.id, each.type.name, "10.0.0.1", each.alive, each.plain_work)
            for each in self._machines()
            if each.ray_id
        ]
        placed = {name: PlacedClaim(name, ray_id) for name, (_, ray_id) in self._claims.items() if ray_id}
        return ClusterView(self._dead_nodes + nodes, placed)
