"""What the scheduler wants of Ray and what it sees there, as plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from rayfleet_actors.protocol.messages import Agent, AgentConfig, Head

CLAIM_PREFIX = "rayfleet-claim-"  # sets our placement groups apart from users' own


@dataclass(frozen=True)
class RayNode:
    ray_id: str
    machine: str
    type: str
    ip: str
    alive: bool = True
    in_use: bool = False  # plain Ray work has some of its CPUs or GPUs


@dataclass(frozen=True)
class PlacedClaim:
    id: str
    ray_id: str


@dataclass(frozen=True)
class ClusterView:
    nodes: list[RayNode] = field(default_factory=list)
    claims: dict[str, PlacedClaim] = field(default_factory=dict)  # by name; pending ones are absent


@dataclass(frozen=True)
class ClaimWish:
    type: str
    machine: str | None = None  # None lets Ray choose a node, or launch one


@dataclass(frozen=True)
class AgentWish:
    claim: PlacedClaim
    config: AgentConfig = field(compare=False)


class Cluster(Protocol):
    async def reconcile(self, claims: Mapping[str, ClaimWish]) -> ClusterView:
        """Make these the only claims there are, then describe the cluster."""

    async def agent(self, wish: AgentWish, head: Head) -> Agent:
        """Find the agent inside a claim, and start it if need be. It ends with its claim."""

    async def check_node(self, agent: Agent) -> list[dict[str, Any]]:
        """Run `rayfleet doctor`'s checks on that agent's node."""
