"""The state and the reason that `nodes` shows for a node of the fleet."""

from rayfleet.protocol.views import NodeState
from rayfleet_actors.head.scheduler.books import Contact
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.scheduler.nodes.transitions import OVERDUE, sentence_for
from rayfleet_actors.head.store.node_records import NodeRecord

_SILENT_SECONDS = 25  # an agent reports at least every 10


def state_of(node: NodeRecord, nodes: Nodes, seen: Sightings) -> tuple[NodeState, str | None]:
    if node.phase == "claiming":
        return "starting", seen.refusals().get(node.type, "waiting for its machine")
    if node.phase == "stopped":
        return "stopped", sentence_for(node)
    if node.phase in ("stopping", "terminating"):
        return "releasing", f"{sentence_for(node)}; {OVERDUE}" if node.overdue else sentence_for(node)
    if node.key in nodes.missing:
        return "unreachable", nodes.why_closed(node)
    if node.phase == "joining":
        return "starting", sentence_for(node)
    return _state_in_service(node, nodes)


def _state_in_service(node: NodeRecord, nodes: Nodes) -> tuple[NodeState, str | None]:
    contact = nodes.contact(node)
    closed = nodes.why_closed(node)
    reason = _why_kept(contact) or closed
    if node.phase == "draining":
        return "draining", reason
    if nodes.silent_for(node) > _SILENT_SECONDS:
        return "unreachable", _why_kept(contact) or "its agent does not answer"
    if closed and contact.attached:  # a link that broke is made anew in a moment
        return "closed", reason
    if contact.health.is_bad:
        return "closed", f"on trial, until an action has run to its end; last fault: {contact.health.cause}"
    if reason is None and nodes.is_only_warm(node):
        return "ready", f"warm after {node.warm_for}"
    return "ready", reason


def _why_kept(contact: Contact) -> str | None:
    for action, attempt in contact.attempts():
        if attempt.unsaved_until:
            return f"kept for outputs that cannot be saved; see `rayfleet why {action.id}`"
    return None
