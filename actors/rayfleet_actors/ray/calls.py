"""Claims as Ray's placement groups, and agents as named actors inside them."""

from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayfleet.protocol.catalog import NODE_ID_LABEL, NODE_TYPE_LABEL, claim_resource
from rayfleet_actors.head.claims import AGENT_PREFIX
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.cluster import CLAIM_PREFIX, AgentWish, ClaimWish, RayNode
from rayfleet_actors.protocol import plain
from rayfleet_actors.ray import _ray, agent_actor, first_release, installed

_HEAD_RESOURCE = "node:__internal_head__"


class RayCalls:
    """Implements `claims.Ray`. Its agents are in the namespace of the calling process."""

    def __init__(self, config: FleetConfig, claim_prefix: str = CLAIM_PREFIX) -> None:
        self._config = config
        self._claim_prefix = claim_prefix
        self._resources: dict[str, dict[str, float]] = {}  # of each live machine, as last listed

    def nodes(self) -> list[RayNode]:
        nodes = [node for node in ray.nodes() if NODE_ID_LABEL in node["Labels"]]
        self._resources = {
            node["Labels"][NODE_ID_LABEL]: node["Resources"] for node in nodes if node["Alive"]
        }
        free = _ray.available_resources()
        return [_node(node, free.get(node["NodeID"])) for node in nodes]

    def claims(self) -> dict[str, str]:
        return {
            table["name"]: id
            for id, table in ray.util.placement_group_table().items()
            if table["name"].startswith(self._claim_prefix) and table["state"] != "REMOVED"
        }

    def create_claim(self, name: str, wish: ClaimWish) -> str | None:
        if wish.machine is None:
            resources = self._config.raw["available_node_types"][wish.type]["resources"]
        elif wish.machine in self._resources:
            resources = self._resources[wish.machine]
        else:
            return None
        group = ray.util.placement_group(
            [_bundle(wish, resources)],
            name=name,
            lifetime="detached",
            bundle_label_selector=[{NODE_ID_LABEL: wish.machine}] if wish.machine else None,
        )
        return str(group.id.hex())

    def remove_claim(self, id: str) -> None:
        ray.util.remove_placement_group(_group(id))

    def host_of_claim(self, id: str) -> str | None:
        table = ray.util.placement_group_table(_group(id))
        state = table.get("state", "REMOVED")
        if state == "REMOVED":
            raise KeyError(id)
        return table["bundles_to_node_id"][0] if state == "CREATED" else None

    def agents(self) -> list[str]:
        return [name for name in ray.util.list_named_actors() if name.startswith(AGENT_PREFIX)]

    def end_agent(self, name: str) -> None:
        with suppress(ValueError):  # no actor has the name
            ray.kill(ray.get_actor(name))

    def find_or_start_agent(self, name: str, wish: AgentWish) -> Any:
        options = {
            "name": name,
            "get_if_exists": True,
            "lifetime": "detached",
            "num_cpus": 0,
            "max_restarts": -1,
            "enable_task_events": False,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(_group(wish.claim.id), 0),
        }
        return ray.remote(portable_agent_class()).options(**options).remote(plain.plain(wish.config))


def portable_agent_class() -> type:
    """Return the agent's actor class, set to travel whole to a node that has another release installed."""
    for module in (agent_actor, first_release, installed, plain):
        ray.cloudpickle.register_pickle_by_value(module)
    return agent_actor.AgentActor


def _bundle(wish: ClaimWish, resources: dict[str, float]) -> dict[str, float]:
    if _HEAD_RESOURCE in resources:
        # Never the head's CPUs: Ray jobs and plain tasks need them.
        bundle = {_HEAD_RESOURCE: 0.001, "GPU": resources.get("GPU")}
    else:
        bundle = {claim_resource(wish.type): 1, "CPU": resources.get("CPU"), "GPU": resources.get("GPU")}
    return {resource: amount for resource, amount in bundle.items() if amount}


def _group(id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(id)))


def _node(node: dict[str, Any], free: dict[str, float] | None) -> RayNode:
    labels = node["Labels"]
    taken = {
        name for name, total in node["Resources"].items() if free is not None and free.get(name, 0) < total
    }
    is_claimed = claim_resource(labels[NODE_TYPE_LABEL]) in taken
    return RayNode(
        node["NodeID"],
        labels[NODE_ID_LABEL],
        labels[NODE_TYPE_LABEL],
        node["NodeManagerAddress"],
        node["Alive"],
        in_use=bool(taken & {"CPU", "GPU"}) and not is_claimed,
    )
