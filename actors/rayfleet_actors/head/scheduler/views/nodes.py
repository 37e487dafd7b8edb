"""Nodes and node types, as `nodes` gives them."""

from collections import Counter, defaultdict

from rayfleet.protocol.catalog import NodeType
from rayfleet.protocol.views import CardOfferView, CardView, HolderView, NodeState, NodeTypeView, NodeView
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.scheduler.nodes.lifecycle import JOINING, Nodes
from rayfleet_actors.head.scheduler.nodes.supply import Supply
from rayfleet_actors.head.store.records import Hold


def node_views(books: Books, nodes: Nodes, supply: Supply) -> list[NodeView]:
    types = {node.machine: node.type for node in supply.ray_nodes.values() if node.alive}
    types |= {machine.id: machine.type for machine in supply.machines.values()}
    holds = {hold.machine or hold.key: hold for hold in books.holds.values() if hold.machine or hold.kept}
    types |= {id: hold.type for id, hold in holds.items()}
    coming = Counter(hold.type for hold in books.holds.values() if hold.machine is None)
    views = []
    for id, name in types.items():
        type = books.config.catalog.get(name) or NodeType(name, 0, None)
        machine, ray_node = supply.machines.get(id), supply.ray_nodes.get(id)
        view = _view(id, type, books.contacts.get(id) if id in holds else None)
        if hold := holds.get(id):
            view["state"], view["reason"] = _held_state(hold, nodes, supply)
            view["name"], view["keep_until"] = hold.name, hold.keep_until
        elif machine and machine.stopped:
            view["state"], view["reason"] = "stopped", "kept for the next launch of its type"
        elif ray_node is None or (ray_node.alive and not ray_node.in_use and coming[name]):
            view["state"] = "starting"
        elif not ray_node.alive:
            view["state"] = "releasing"
        elif type.head:
            view["state"], view["reason"] = "ready", "takes no actions, as it has no card"
        else:
            view["state"] = "ray"
            view["reason"] = "runs plain Ray work" if ray_node.in_use else "idle, and free for plain Ray work"
        view["private_ip"] = ray_node.ip if ray_node else machine.private_ip if machine else None
        view["public_ip"], view["since"] = (
            (machine.public_ip, machine.launched_at) if machine else (None, None)
        )
        views.append(view)
    views.sort(key=lambda view: (not view["head"], view["type"], view["since"] or 0, view["id"]))
    return views + [_pool_view(pool, books.contact(pool)) for pool in books.config.pools]


def _held_state(hold: Hold, nodes: Nodes, supply: Supply) -> tuple[NodeState, str | None]:
    if hold.phase == "claiming":
        return "starting", supply.shortages().get(hold.type, "waiting for its machine")
    if hold.phase != "held":
        return "stopped" if hold.phase == "stopped" else "releasing", hold.reason
    if hold.key in nodes.missing_since:
        return "unreachable", nodes.closed(hold)
    if hold.reason == JOINING:
        return "starting", JOINING
    return "draining" if hold.leaving else "ready", nodes.closed(hold)


def _pool_view(name: str, contact: Contact) -> NodeView:
    view = _view(name, NodeType(name, 0, None), contact)
    view["reason"] = contact.status.problem if contact.attached and contact.status else "not answering"
    view["cpus"] = view["memory_mib"] = None
    view["state"] = "unreachable" if view["reason"] else "ready"
    return view


def _view(id: str, type: NodeType, contact: Contact | None) -> NodeView:
    status = contact.status if contact else None
    needs = [action.attempt.need for action in contact.actions.values() if action.attempt] if contact else []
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
        actions=len(needs),
        cpus=status.cpus if status else type.cpus or None,
        reserved_cpus=sum(need.milli_cpus for need in needs) / 1000,
        used_cpus=status.used_cpus if status else None,
        memory_mib=status.memory_mib if status else type.memory_mib,
        reserved_memory_mib=sum(need.memory_mib for need in needs),
        used_memory_mib=status.used_memory_mib if status else None,
        architecture=status.architecture if status else None,
        driver=status.driver if status else None,
        protocol=status.protocol if status else None,
        disks=status.disks if status else [],
        gpus=_cards(contact) if contact else [],
    )


def _cards(contact: Contact) -> list[CardView]:
    holders: dict[str, list[HolderView]] = defaultdict(list)
    for action in contact.actions.values():
        if attempt := action.attempt:
            for slice in attempt.slices:
                used = attempt.used_by_card.get(slice["uuid"])
                holder = HolderView(
                    action=action.id, name=action.spec.name, reserved_mib=slice["memory_mib"], used_mib=used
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
        for card in (contact.status.cards if contact.status else [])
    ]


def node_type_views(books: Books, supply: Supply, nodes: list[NodeView]) -> list[NodeTypeView]:
    counts = Counter(node["type"] for node in nodes if node["state"] != "stopped")
    learnt, shortages, views = books.planner.capacities(), supply.shortages(), []
    for type in books.config.catalog.values():
        cards = [CardOfferView(model=card.model, memory_mib=card.memory_mib) for card in type.cards]
        if (capacity := learnt.get(type.name)) and len(capacity.models) == len(capacity.card_mib):
            pairs = zip(capacity.models, capacity.card_mib, strict=True)
            cards = [CardOfferView(model=model, memory_mib=mib) for model, mib in pairs]
        reason = shortages.get(type.name)
        if type.head:
            reason = "it is the head"
        elif not type.claimable:
            reason = "for plain Ray work only"
        elif counts[type.name] >= type.max_workers:
            reason = f"at its max_workers of {type.max_workers}"
        views.append(
            NodeTypeView(
                name=type.name,
                head=type.head,
                cpus=type.cpus,
                memory_mib=type.memory_mib,
                gpus=cards,
                simulated=type.simulated,
                price=type.price,
                spot=type.spot,
                nodes=counts[type.name],
                max_workers=type.max_workers,
                available=reason is None,
                reason=reason,
            )
        )
    return views
