"""The node types on offer, as `nodes types` gives them."""

from collections import Counter
from collections.abc import Mapping

from rayfleet.planning.model import Capacity
from rayfleet.protocol.catalog import NodeType
from rayfleet.protocol.views import CardOfferView, NodeTypeView, NodeView
from rayfleet_actors.head.scheduler.books import Books


def node_type_views(books: Books, shortages: Mapping[str, str], nodes: list[NodeView]) -> list[NodeTypeView]:
    running = Counter(node["type"] for node in nodes if node["state"] != "stopped")
    measured = books.planner.capacities()
    return [
        _view(type, running[name], measured.get(name), shortages.get(name))
        for name, type in books.config.catalog.items()
    ]


def _view(type: NodeType, running: int, measured: Capacity | None, shortage: str | None) -> NodeTypeView:
    reason = _limit(type, running) or shortage
    return NodeTypeView(
        name=type.name,
        head=type.head,
        cpus=type.cpus,
        memory_mib=type.memory_mib,
        gpus=_cards(type, measured),
        simulated=type.simulated,
        price=type.price,
        spot=type.spot,
        nodes=running,
        max_workers=type.max_workers,
        available=reason is None,
        reason=reason,
    )


def _limit(type: NodeType, running: int) -> str | None:
    """Say why the cluster file allows no further node of this type, if it does not."""
    if type.head:
        return "it is the head"
    if not type.claimable:
        return "for plain Ray work only"
    if running >= type.max_workers:
        return f"at its max_workers of {type.max_workers}"
    return None


def _cards(type: NodeType, measured: Capacity | None) -> list[CardOfferView]:
    """List a type's cards as they were measured, or else as they are advertised."""
    if measured and len(measured.models) == len(measured.card_mib):
        pairs = zip(measured.models, measured.card_mib, strict=True)
        return [CardOfferView(model=model, memory_mib=mib) for model, mib in pairs]
    return [CardOfferView(model=card.model, memory_mib=card.memory_mib) for card in type.cards]
