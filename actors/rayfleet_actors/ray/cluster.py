"""Claims as Ray placement groups, and agents as actors inside them."""

import asyncio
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
from rayfleet_actors.protocol.messages import Agent, Head
from rayfleet_actors.ray import _ray
from rayfleet_actors.ray.agent import AgentActor, Proxy


class RayCluster:
    """Ray's calls block, so each runs in a thread."""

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
        groups = self._groups = _existing_groups() if self._groups is None else self._groups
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
        if wish.machine is None:
            resources = self._config.raw["available_node_types"][wish.type]["resources"]
        elif found := [n for n in nodes if n["Alive"] and n["Labels"][NODE_ID_LABEL] == wish.machine]:
            resources = found[0]["Resources"]
        else:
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

    async def agent(self, wish: AgentWish, head: Head) -> Agent:
        proxy = await asyncio.to_thread(self._agent, wish)
        if (await proxy.config()).settings != wish.config.settings:  # as after `ray up --no-restart`
            await asyncio.to_thread(proxy.kill)
            raise Unavailable(f"The agent of {wish.config.node_id} is being replaced, for the new settings.")
        return cast(Agent, proxy)

    def _agent(self, wish: AgentWish) -> Proxy:
        name = f"agent-{wish.config.node_id}-{wish.claim.id}"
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
        return Proxy(name, ray.remote(AgentActor).options(**options).remote(wish.config))

    async def check_node(self, agent: Agent) -> list[dict[str, Any]]:
        return list(await cast(Proxy, agent).check_node())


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
