"""The state and the reason that `nodes` shows for a node of the fleet."""

from rayfleet.protocol.views import NodeState
from rayfleet_actors.head.scheduler.books import Contact
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.scheduler.nodes.transitions import sentence_for
from rayfleet_actors.head.store.records import NodeRecord


def state_of(node: NodeRecord, nodes: Nodes, seen: Sightings) -> tuple[NodeState, str | None]:
    if node.phase == "claiming":
        return "starting", seen.refusals().get(node.type, "waiting for its machine")
    if node.phase == "stopped":
        return "stopped", sentence_for(node)
    if node.phase in ("stopping", "terminating"):
        return "releasing", sentence_for(node)
    if node.key in nodes.missing_since:
        return "unreachable", nodes.why_closed(node)
    if node.phase == "joining":
        return "starting", sentence_for(node)
    reason = _why_kept(nodes.contact(node)) or nodes.why_closed(node)
    return "draining" if node.phase == "draining" else "ready", reason


def _why_kept(contact: Contact) -> str | None:
    for action, attempt in contact.attempts():
        if attempt.unsaved_until:
            return f"kept for outputs that cannot be saved; see `rayfleet why {action.id}`"
    return None
