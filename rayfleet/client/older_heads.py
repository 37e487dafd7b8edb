"""Completes the views of a head that is older than this client.

A field that the head does not know is null, as any unknown value is, so nothing else need look for it.
"""

from rayfleet.protocol.views import ActionView, NodeView
from rayfleet.protocol.wire import ClusterView


def complete_cluster(view: ClusterView) -> ClusterView:
    view.setdefault("protocol", None)
    return view


def complete_action(view: ActionView) -> ActionView:
    view.setdefault("reason_code", None)
    for attempt in view["attempts"]:
        attempt.setdefault("reason_code", None)
    return view


def complete_node(view: NodeView) -> NodeView:
    view.setdefault("protocol", None)
    return view
