"""Whose each machine is at present, which decides the line of the bill that it goes to."""

from typing import Literal

from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings

Holder = Literal["fleet", "ray"]


def holders(config: FleetConfig, nodes: Nodes, seen: Sightings) -> dict[str, Holder]:
    """Name the holder of each worker that has one. A worker that is booting or idle is left out."""
    claimed = {node.machine for node in nodes if node.in_service}
    found: dict[str, Holder] = {}
    for machine in seen.machines.values():
        type = config.catalog.get(machine.type)
        ray_node = seen.ray_nodes.get(machine.id)
        runs_plain_work = ray_node is not None and ray_node.alive and ray_node.in_use
        if machine.head:
            continue
        if machine.id in claimed:
            found[machine.id] = "fleet"
        elif runs_plain_work or (type and not type.claimable):
            found[machine.id] = "ray"
    return found
