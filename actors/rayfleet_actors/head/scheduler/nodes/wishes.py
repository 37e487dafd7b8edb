"""Lists the claims, agents and machine orders that the nodes call for. Each list replaces the last."""

from rayfleet.protocol.catalog import NodeType
from rayfleet.protocol.exchange import MachineOrders
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.cluster import AgentWish, ClaimWish
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.store.node_records import IN_SERVICE, Phase
from rayfleet_actors.protocol.messages import AgentConfig


def claim_wishes(config: FleetConfig, nodes: Nodes) -> dict[str, ClaimWish]:
    """List the claims that should exist. A missing node has none, or Ray would buy a replacement for it."""
    wishes = {}
    for node in nodes:
        if node.in_service and node.key not in nodes.missing:
            wishes[node.claim] = ClaimWish(node.type, node.machine)
        elif node.phase == "claiming" and node.type in config.catalog:
            wishes[node.claim] = ClaimWish(node.type)
    return wishes


def agent_wishes(config: FleetConfig, nodes: Nodes, seen: Sightings) -> dict[str, AgentWish]:
    """List, by machine, the agents that should run: one in each claim that is where it belongs."""
    wishes = {}
    for node in nodes:
        host = seen.host_of_claim(node) if node.in_service else None
        if host is None or host.machine != node.machine:
            continue
        machine = seen.machines.get(host.machine)
        agent = AgentConfig(
            config.cluster,
            host.machine,
            config.catalog.get(node.type) or NodeType(node.type, 0, None),
            config.settings,
            local_cloud=config.cloud == "local",
            private_ip=host.ip,
            public_ip=machine.public_ip if machine else None,
        )
        wishes[host.machine] = AgentWish(seen.claims[node.claim], agent)
    return wishes


def machine_orders(nodes: Nodes) -> MachineOrders:
    def machines(*phases: Phase) -> list[str]:
        return sorted(node.machine for node in nodes if node.machine and node.phase in phases)

    return MachineOrders(
        busy=machines(*IN_SERVICE),
        terminate=machines("terminating"),
        stop=machines("stopping", "stopped"),
        resume=machines("claiming"),
    )
