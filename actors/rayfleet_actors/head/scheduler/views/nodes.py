"""Nodes, as `nodes` gives them: the fleet's, the cluster's other machines, and the pools."""

import json
from collections import defaultdict

from rayfleet.planning.steps import Steps
from rayfleet.protocol.catalog import NodeType
from rayfleet.protocol.views import CardView, HolderView, NodeState, NodeView
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.scheduler.nodes.appearance import state_of
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.store.node_records import NodeRecord
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import NodeStatus


def node_views(books: Books, nodes: Nodes, seen: Sightings) -> Steps[list[NodeView]]:
    """Show each node as it is when its turn comes. One that has gone by then is left out."""
    # A claim without a machine is shown only if a user has asked for it.
    records = {node.machine or node.key: node for node in nodes if node.machine or node.kept}
    awaited_types = {node.type for node in nodes if node.machine is None}
    views = []
    for id, name in _types_by_id(records, seen).items():
        yield
        view = _blank_view(id, books.config.catalog.get(name) or NodeType(name, 0, None))
        if record := nodes.on(id) or nodes.get(id):
            _add_record(view, record, nodes, seen)
            _add_contact(view, books.contacts.get(id))
        elif id in seen.machines or id in seen.ray_nodes:
            view["state"], view["reason"] = _unclaimed_state(view, seen, name in awaited_types)
        else:
            continue
        _add_addresses(view, seen)
        views.append(view)
    views.sort(key=_head_first)
    return views + [_pool_view(pool, books.contact(pool)) for pool in books.config.pools]


def _types_by_id(records: dict[str, NodeRecord], seen: Sightings) -> dict[str, str]:
    in_ray = {node.machine: node.type for node in seen.ray_nodes.values() if node.alive}
    in_cloud = {machine.id: machine.type for machine in seen.machines.values()}
    return in_ray | in_cloud | {id: node.type for id, node in records.items()}


def _head_first(view: NodeView) -> tuple[bool, str, float, str]:
    return not view["head"], view["type"], view["since"] or 0, view["id"]


def _add_record(view: NodeView, node: NodeRecord, nodes: Nodes, seen: Sightings) -> None:
    view["state"], view["reason"] = state_of(node, nodes, seen)
    view["name"] = node.name
    view["keep_until"] = node.warm_until if node.phase == "ready" and not node.kept else node.keep_until


def _unclaimed_state(view: NodeView, seen: Sightings, awaited: bool) -> tuple[NodeState, str | None]:
    """Describe a machine that the fleet has not claimed. With `awaited`, a claim waits for its type."""
    machine = seen.machines.get(view["id"])
    ray_node = seen.ray_nodes.get(view["id"])
    if machine and machine.stopped:
        return "stopped", "kept for the next launch of its type"
    if ray_node is None:
        return "starting", None
    if not ray_node.alive:
        return "releasing", None
    if awaited and not ray_node.in_use:
        return "starting", None
    if view["head"]:
        return "ready", "takes no actions, as it has no card"
    if ray_node.in_use:
        return "ray", "runs plain Ray work"
    return "ray", "idle, and free for plain Ray work"


def _add_addresses(view: NodeView, seen: Sightings) -> None:
    if machine := seen.machines.get(view["id"]):
        view["private_ip"] = machine.private_ip
        view["public_ip"] = machine.public_ip
        view["since"] = machine.launched_at
    if ray_node := seen.ray_nodes.get(view["id"]):
        view["private_ip"] = ray_node.ip


def _pool_view(name: str, contact: Contact) -> NodeView:
    view = _blank_view(name, NodeType(name, 0, None))
    _add_contact(view, contact)
    status = contact.status if contact.attached else None
    if status is None or status.problem:
        view["state"] = "unreachable"
        view["reason"] = status.problem if status else "not answering"
    view["cpus"] = None
    view["memory_mib"] = None
    return view


def _blank_view(id: str, type: NodeType) -> NodeView:
    """Show a node of which only the type is known."""
    return NodeView(
        id=id,
        name=None,
        type=type.name,
        head=type.head,
        state="ready",
        reason=None,
        spot=type.spot,
        price=type.price,
        private_ip=None,
        public_ip=None,
        since=None,
        keep_until=None,
        actions=0,
        cpus=type.cpus or None,
        reserved_cpus=0.0,
        used_cpus=None,
        memory_mib=type.memory_mib,
        reserved_memory_mib=0,
        used_memory_mib=None,
        architecture=None,
        driver=None,
        protocol=None,
        disks=[],
        gpus=[],
        drives=None,
        foreign_containers=None,
    )


def _add_contact(view: NodeView, contact: Contact | None) -> None:
    if contact is None:
        return
    needs = [attempt.need for _, attempt in contact.attempts()]
    view["actions"] = len(needs)
    view["reserved_cpus"] = sum(need.milli_cpus for need in needs) / 1000
    view["reserved_memory_mib"] = sum(need.memory_mib for need in needs)
    if status := contact.status:
        view["cpus"] = status.cpus
        view["used_cpus"] = status.used_cpus
        view["memory_mib"] = status.memory_mib
        view["used_memory_mib"] = status.used_memory_mib
        view["architecture"] = status.architecture
        view["driver"] = status.driver
        view["protocol"] = status.protocol
        view["disks"] = status.disks
        view["gpus"] = _card_views(contact, status)
    if survey := contact.survey:
        view["drives"] = survey.drives
        view["foreign_containers"] = survey.foreign_containers


def _card_views(contact: Contact, status: NodeStatus) -> list[CardView]:
    holders: dict[str, list[HolderView]] = defaultdict(list)
    for action, attempt in contact.attempts():
        for slice in attempt.slices:
            holder = HolderView(
                action=action.id,
                name=_name_of(action),
                reserved_mib=slice["memory_mib"],
                used_mib=attempt.used_by_card.get(slice["uuid"]),
            )
            holders[slice["uuid"]].append(holder)
    return [
        CardView(
            uuid=card.uuid,
            index=card.index,
            model=card.model,
            simulated=card.simulated,
            total_mib=card.capacity_mib,
            reserved_mib=sum(holder["reserved_mib"] for holder in holders[card.uuid]),
            used_mib=card.used_mib,
            foreign_mib=card.foreign_mib,
            utilization=card.utilization,
            problem=card.problem,
            slices=holders[card.uuid],
        )
        for card in status.cards
    ]


def _name_of(action: Action) -> str | None:
    """Read its name alone, which is many times quicker than loading its spec."""
    try:
        name = json.loads(action.spec_json)["name"]
    except (ValueError, TypeError, LookupError, RecursionError):
        return None
    return name if isinstance(name, str) else None
