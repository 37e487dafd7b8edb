"""The errors by which any part of the agent fails an attempt's start."""

from rayfleet.errors import FleetError


class LaunchFailed(FleetError):
    """The attempt cannot start; the message is its reason."""


class NodeFault(LaunchFailed):
    """The node is to blame, and the attempt would have started on another."""
