"""The node's side of an action's own Ray cluster."""
