"""Puts what happens to a node into events and lines of the log."""

from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.nodes.transitions import Trigger, sentence_for
from rayfleet_actors.head.store.node_records import NodeRecord


def announce(books: Books, node: NodeRecord, event: str, reason: str | None) -> None:
    data: dict[str, object] = {"state": event, "type": node.type, "name": node.name, "reason": reason}
    if event == "ready":
        data["launch_seconds"] = max(books.now() - node.claimed_at, 0.0)
    books.announce("node.state", node.machine or node.key, data)


def tell(books: Books, node: NodeRecord, event: str, reason: str | None) -> None:
    """Announce and log something that leaves its phase as it is."""
    announce(books, node, event, reason)
    books.decisions.note(f"{event} {node.key} (machine {node.machine}): {reason}")


def log_move(books: Books, node: NodeRecord, event: str, trigger: Trigger, purpose: str | None) -> None:
    offer = books.config.catalog.get(node.type)
    price = f"${offer.price:g} an hour" if offer and offer.price is not None else "price unknown"
    verb = {"claiming": "renting", "held": "claimed"}.get(event, event)
    machine = f"machine {node.machine}, " if node.machine else ""
    why = purpose or sentence_for(node)
    line = f"{verb} {node.key} ({machine}type {node.type}, {price}) [{trigger}]"
    books.decisions.note(f"{line}: {why}" if why else line)
