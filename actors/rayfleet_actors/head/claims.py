"""Makes Ray's claims and agents those that the scheduler wishes for, and leaves nothing else there.

It runs unchanged on Ray and on the tests' model of it, so that a leak shows in both.
"""

from collections import deque
from collections.abc import Mapping
from typing import Protocol

from rayfleet_actors.head.scheduler.cluster import ClaimWish, ClusterView, PlacedClaim, RayNode

AGENT_PREFIX = "agent-"  # of the actors' names
# A placed claim stays so while its node lives, unless someone removes it by hand. So few are asked again.
_RECHECKS_A_ROUND = 20


class Ray(Protocol):
    """What is asked of Ray. Each call blocks."""

    def nodes(self) -> list[RayNode]:
        """List the fleet's nodes, with those that have died."""

    def claims(self) -> dict[str, str]:
        """Give the id of each claim that exists, by its name."""

    def create_claim(self, name: str, wish: ClaimWish) -> str | None:
        """Make a claim and give its id, or None while the machine that it names is not in Ray."""

    def remove_claim(self, id: str) -> None:
        """Remove a claim. The agent inside it stops running, but Ray keeps trying to restart it."""

    def host_of_claim(self, id: str) -> str | None:
        """Give Ray's id of a claim's node, or None while it is pending. Raises KeyError once it is gone."""

    def agents(self) -> list[str]:
        """Name the agents that run, or that Ray is trying to run."""

    def end_agent(self, name: str) -> None:
        """End an agent for good, if there is one of this name."""


def agent_name(machine: str, claim_id: str) -> str:
    return f"{AGENT_PREFIX}{machine}-{claim_id}"


class Claims:
    def __init__(self, ray: Ray) -> None:
        self._ray = ray
        self._ids: dict[str, str] | None = None  # by name
        self._placed: dict[str, PlacedClaim] = {}
        self._to_recheck: deque[str] = deque()

    def reconcile(self, wishes: Mapping[str, ClaimWish]) -> ClusterView:
        """Make these the only claims there are, then describe the cluster."""
        try:
            return self._reconcile(wishes)
        except Exception:
            # A call that failed may still have taken effect.
            self._ids = None
            self._placed.clear()
            raise

    def _reconcile(self, wishes: Mapping[str, ClaimWish]) -> ClusterView:
        if self._ids is None:
            self._ids = self._ray.claims()
        ids = self._ids
        for name in sorted(ids.keys() - wishes.keys()):
            self._placed.pop(name, None)
            self._ray.remove_claim(ids.pop(name))
        nodes = self._ray.nodes()
        machines = {node.ray_id: node.machine for node in nodes if node.alive}
        self._doubt_placements(machines)
        for name, wish in wishes.items():
            if name not in ids:
                if id := self._ray.create_claim(name, wish):
                    ids[name] = id
            elif name not in self._placed:
                self._look_up(name, ids)
        self._end_stray_agents(machines)
        return ClusterView(nodes, dict(self._placed))

    def _doubt_placements(self, machines: Mapping[str, str]) -> None:
        """Forget where those claims are whose node has died, and a few others in turn."""
        if not self._to_recheck:
            self._to_recheck.extend(self._placed)
        for _ in range(min(_RECHECKS_A_ROUND, len(self._to_recheck))):
            self._placed.pop(self._to_recheck.popleft(), None)
        self._placed = {name: claim for name, claim in self._placed.items() if claim.ray_id in machines}

    def _look_up(self, name: str, ids: dict[str, str]) -> None:
        try:
            host = self._ray.host_of_claim(ids[name])
        except KeyError:
            del ids[name]  # the next round makes it again
            return
        if host is not None:
            self._placed[name] = PlacedClaim(ids[name], host)

    def _end_stray_agents(self, machines: Mapping[str, str]) -> None:
        """End each agent whose claim is gone, or has moved to another machine.

        Ray would try to restart the first kind for ever, and warn every job of it. It would start the second
        kind on the other machine, under the name of the one that died.
        """
        rightful = {
            agent_name(machines[claim.ray_id], claim.id)
            for claim in self._placed.values()
            if claim.ray_id in machines
        }
        for name in self._ray.agents():
            if name not in rightful:
                self._ray.end_agent(name)
