"""Whose each machine is at present, which decides the line of the bill that it goes to."""

from collections import Counter
from typing import Literal

from rayfleet.protocol.exchange import Machine
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings

Holder = Literal["fleet", "ray", "warm"]

_LAUNCH_LAG = 30  # seconds after a claim's end in which its machine may still be launched


def holders(config: FleetConfig, nodes: Nodes, seen: Sightings, clock: Clock) -> dict[str, Holder]:
    """Name the holder of each worker of which it can be told. Call it in every tick."""
    claimed = {node.machine for node in nodes if node.in_service}
    warm = {node.machine for node in nodes if nodes.is_only_warm(node)}
    unwanted_since = _unwanted_since(config, nodes, seen, clock)

    def is_plain_rays(machine: Machine) -> bool:
        type = config.catalog.get(machine.type)
        if type and not type.claimable:
            return True
        if ray_node := seen.ray_nodes.get(machine.id):
            return ray_node.alive and ray_node.in_use
        # Short tasks and request_resources are never seen to use a node, but nothing else had it launched.
        if machine.launched_at is None or machine.type not in unwanted_since:
            return False
        return clock.steady_at(machine.launched_at) > unwanted_since[machine.type] + _LAUNCH_LAG

    found: dict[str, Holder] = {}
    for machine in seen.machines.values():
        if machine.id in claimed:
            found[machine.id] = "warm" if machine.id in warm else "fleet"
        elif not machine.head and is_plain_rays(machine):
            found[machine.id] = "ray"
    return found


def _unwanted_since(config: FleetConfig, nodes: Nodes, seen: Sightings, clock: Clock) -> dict[str, float]:
    """Say, by type, since when neither a claim nor `min_workers` has called for another machine."""
    awaited = {node.type for node in nodes if node.phase == "claiming"}
    joined = Counter(ray_node.type for ray_node in seen.ray_nodes.values() if ray_node.alive)
    return {
        name: clock.started_at("no machine wanted", name)
        for name, type in config.catalog.items()
        if name not in awaited and joined[name] >= type.min_workers
    }
