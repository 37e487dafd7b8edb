"""Questions about one node that its record, the cluster file and its agent's last report answer."""

import json
from functools import lru_cache

from rayfleet.protocol.catalog import CardOffer
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.books import Contact
from rayfleet_actors.head.scheduler.nodes.transitions import OUTDATED_TYPE, sentence_for
from rayfleet_actors.head.store.node_records import NodeRecord
from rayfleet_actors.protocol.versions import missing_abilities


def is_head(config: FleetConfig, node: NodeRecord) -> bool:
    type = config.catalog.get(node.type)
    return bool(type and type.head)


def hardware_of(config: FleetConfig, type: str) -> str | None:
    """Describe what a type offers, as text that changes whenever the offer does."""
    offer = config.catalog.get(type)
    return _hardware(offer.cpus, offer.memory_mib, offer.cards) if offer else None


@lru_cache(maxsize=256, typed=True)  # it is asked for at each report of an agent
def _hardware(cpus: float, memory_mib: int | None, cards: tuple[CardOffer, ...]) -> str:
    # Stored nodes are compared with this text, so changing it takes a migration.
    described = [{"model": card.model, "memory_mib": card.memory_mib} for card in cards]
    return json.dumps([cpus, memory_mib, described])


def is_outdated(config: FleetConfig, node: NodeRecord) -> bool:
    """Whether the cluster file has changed or removed the node's type since the node was claimed."""
    hardware = hardware_of(config, node.type)
    if hardware is None:
        return True
    return node.hardware not in (None, hardware) and not is_head(config, node)


def is_planned(config: FleetConfig, node: NodeRecord) -> bool:
    """Whether the planner counts on it, as a node or as one on its way."""
    if node.in_service:
        return not is_outdated(config, node)
    restarting = node.leaving == "restart" and node.phase != "terminating"
    return (node.phase == "claiming" or restarting) and node.type in config.catalog


def lacking_abilities(contact: Contact) -> str | None:
    """Name what this scheduler may order and the node's agent cannot do, if there is anything."""
    lacking = missing_abilities(contact.status.abilities) if contact.status else []
    return ", ".join(lacking) or None


def is_replaceable(config: FleetConfig, node: NodeRecord) -> bool:
    """Whether the fleet may end it for a fault. A user's own machine would only come back as it is."""
    return not (node.kept or is_head(config, node) or config.cloud == "ssh")


def trouble_of(contact: Contact) -> str | None:
    """Say what is wrong with a node, even if that has not closed it yet."""
    status = contact.status
    if status is None:
        return None
    return status.fault or contact.health.cause or status.problem


def why_closed(config: FleetConfig, node: NodeRecord, contact: Contact, missing: bool) -> str | None:
    """Say why a node in service takes no new action, in words that follow "it is"."""
    if is_outdated(config, node):
        return OUTDATED_TYPE
    if node.phase == "draining":
        return sentence_for(node) or "draining"
    if missing:
        return "not answering"
    if not contact.attached:
        return "reconnecting"
    return (
        _outdated_agent(config, node, contact) or _fault(config, node, contact) or _passing_trouble(contact)
    )


def _outdated_agent(config: FleetConfig, node: NodeRecord, contact: Contact) -> str | None:
    lacking = lacking_abilities(contact)
    if lacking is None:
        return None
    if is_head(config, node):
        fix = "run `rayfleet up` again once its actions have ended"
    else:
        fix = "it is replaced once it is empty, which `rayfleet nodes drain` brings about now"
    return f"running an older agent, which lacks {lacking}; {fix}"


def _fault(config: FleetConfig, node: NodeRecord, contact: Contact) -> str | None:
    if contact.status and contact.status.fault:
        fault = f"faulty: {contact.status.fault}"
        sequel = "it needs a reboot"
    elif contact.health.rests_until is not None:
        fault = f"faulty, {contact.health.faults} times in a row: {contact.health.cause}"
        sequel = "it is tried again in a few minutes"
    else:
        return None
    return f"{fault}; {'it is replaced once it is empty' if is_replaceable(config, node) else sequel}"


def _passing_trouble(contact: Contact) -> str | None:
    if contact.strays:
        return "stopping attempts that were given up"
    # Nobody knows which slices such an attempt holds, so none can be given out beside it.
    if any(attempt.unreadable is not None for _, attempt in contact.attempts()):
        return "stopping an attempt whose record cannot be read"
    return contact.status.problem if contact.status else None
