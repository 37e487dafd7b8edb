"""Claims as Ray placement groups, and agents as actors inside them."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any, cast

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayfleet.errors import Unavailable
from rayfleet.protocol.catalog import NAMESPACE, NODE_ID_LABEL, NODE_TYPE_LABEL, claim_resource
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.cluster import (
    CLAIM_PREFIX,
    AgentWish,
    ClaimWish,
    ClusterView,
    PlacedClaim,
    RayNode,
)
from rayfleet_actors.protocol import plain
from rayfleet_actors.protocol.calls import Caller
from rayfleet_actors.protocol.checks import Check
from rayfleet_actors.protocol.messages import Agent, Head, RemoteAgent
from rayfleet_actors.protocol.versions import SCHEDULER_GREETING
from rayfleet_actors.ray import _ray, agent_actor, first_release, installed
from rayfleet_actors.ray.line import Line

AGENT_PREFIX = "agent-"  # of the actors' names

logger = logging.getLogger(__name__)


class RayCluster:
    """Gives the scheduler its claims and its agents. Ray's calls block, so each runs in a thread."""

    def __init__(self, config: FleetConfig) -> None:
        self._config = config
        self._groups: dict[str, PlacementGroup] | None = None

    async def reconcile(self, claims: Mapping[str, ClaimWish]) -> ClusterView:
        try:
            return await asyncio.to_thread(self._reconcile, claims)
        except Exception:
            self._groups = None  # a call that failed may still have taken effect
            raise

    def _reconcile(self, claims: Mapping[str, ClaimWish]) -> ClusterView:
        if self._groups is None:
            self._groups = _existing_groups()
        groups = self._groups
        for name in groups.keys() - claims.keys():
            ray.util.remove_placement_group(groups.pop(name))
        nodes = [node for node in ray.nodes() if NODE_ID_LABEL in node["Labels"]]
        placed = {}
        for name, wish in claims.items():
            if name not in groups:
                self._create(groups, name, wish, nodes)
                continue
            table = ray.util.placement_group_table(groups[name])
            if table.get("state") == "CREATED":
                placed[name] = PlacedClaim(table["placement_group_id"], table["bundles_to_node_id"][0])
            elif table.get("state", "REMOVED") == "REMOVED":
                del groups[name]
        free = _ray.available_resources()
        return ClusterView([_node(node, free.get(node["NodeID"])) for node in nodes], placed)

    def _create(
        self, groups: dict[str, PlacementGroup], name: str, wish: ClaimWish, nodes: list[Any]
    ) -> None:
        resources = self._resources_of(wish, nodes)
        if resources is None:
            return
        if "node:__internal_head__" in resources:
            # Never the head's CPUs: Ray jobs and plain tasks need them.
            bundle = {"node:__internal_head__": 0.001, "GPU": resources.get("GPU")}
        else:
            bundle = {claim_resource(wish.type): 1, "CPU": resources.get("CPU"), "GPU": resources.get("GPU")}
        groups[name] = ray.util.placement_group(
            [{resource: amount for resource, amount in bundle.items() if amount}],
            name=name,
            lifetime="detached",
            bundle_label_selector=[{NODE_ID_LABEL: wish.machine}] if wish.machine else None,
        )

    def _resources_of(self, wish: ClaimWish, nodes: list[Any]) -> Any:
        """Return what the claimed node has, or None while the machine that is wished for is not in Ray."""
        if wish.machine is None:
            return self._config.raw["available_node_types"][wish.type]["resources"]
        for node in nodes:
            if node["Alive"] and node["Labels"][NODE_ID_LABEL] == wish.machine:
                return node["Resources"]
        return None

    async def agent(self, wish: AgentWish, head: Head) -> Agent:
        node = wish.config.node_id
        name = f"{AGENT_PREFIX}{node}-{wish.claim.id}"
        line = Line.to_named(name, await asyncio.to_thread(_find_or_start_agent, name, wish))
        agent = cast(RemoteAgent, Caller(RemoteAgent, line.send))
        if await agent.is_outdated(wish.config.settings):
            logger.info("Replacing the agent of node %s, for new settings or newly installed code", node)
            await line.end_actor()
            raise Unavailable(f"The agent of {node} is being replaced.")
        greeting = await agent.greet(SCHEDULER_GREETING)
        abilities = ", ".join(greeting.abilities)
        logger.info("The agent of node %s speaks protocol %d, with %s", node, greeting.protocol, abilities)
        return agent

    async def check_node(self, agent: Agent) -> list[Check]:
        return await cast(RemoteAgent, agent).check_node()


def portable_agent_class() -> type:
    """Return the agent's actor class, set to travel whole to a node that has another release installed."""
    for module in (agent_actor, first_release, installed, plain):
        ray.cloudpickle.register_pickle_by_value(module)
    return agent_actor.AgentActor


def _find_or_start_agent(name: str, wish: AgentWish) -> Any:
    options = {
        "name": name,
        "namespace": NAMESPACE,
        "get_if_exists": True,
        "lifetime": "detached",
        "num_cpus": 0,
        "max_restarts": -1,
        "enable_task_events": False,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(_group(wish.claim.id), 0),
    }
    return ray.remote(portable_agent_class()).options(**options).remote(plain.plain(wish.config))


def _group(id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(id)))


def _existing_groups() -> dict[str, PlacementGroup]:
    return {
        table["name"]: _group(id)
        for id, table in ray.util.placement_group_table().items()
        if table["name"].startswith(CLAIM_PREFIX) and table["state"] != "REMOVED"
    }


def _node(node: dict[str, Any], free: dict[str, float] | None) -> RayNode:
    total = node["Resources"]
    in_use = free is not None and any(free.get(name, 0) < total.get(name, 0) for name in ("CPU", "GPU"))
    labels = node["Labels"]
    return RayNode(
        node["NodeID"],
        labels[NODE_ID_LABEL],
        labels[NODE_TYPE_LABEL],
        node["NodeManagerAddress"],
        node["Alive"],
        in_use,
    )
