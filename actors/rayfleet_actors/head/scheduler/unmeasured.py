"""Tells the leases whose use their node's agent reports as a stranger's."""

from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import NodeStatus


def is_unmeasured(action: Action, node: NodeStatus) -> bool:
    return action.lease and "ray" not in node.abilities
