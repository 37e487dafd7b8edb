"""Gets along with a head that is older than this client.

A field that the head does not know is null, as any unknown value is, so nothing else need look for it.
"""

from rayfleet.client.session import Session
from rayfleet.errors import InvalidInput
from rayfleet.protocol.views import ActionView, NodeView
from rayfleet.protocol.wire import ClusterView


def require_newer_head(session: Session, wanted: str) -> None:
    """Refuse what a head of the first release would not understand, or would silently pass over."""
    if complete_cluster(session.json("GET", "/v1/cluster"))["protocol"] is None:
        raise InvalidInput(
            f"This cluster runs a rayfleet that is too old for {wanted}; "
            "upgrade the head with: rayfleet up FILE"
        )


def complete_cluster(view: ClusterView) -> ClusterView:
    view.setdefault("protocol", None)
    return view


def complete_action(view: ActionView) -> ActionView:
    view.setdefault("reason_code", None)
    view.setdefault("saved", None)
    view.setdefault("unsaved_until", None)
    for attempt in view["attempts"]:
        attempt.setdefault("reason_code", None)
        attempt.setdefault("lost", None)
    return view


def complete_node(view: NodeView) -> NodeView:
    view.setdefault("protocol", None)
    return view
