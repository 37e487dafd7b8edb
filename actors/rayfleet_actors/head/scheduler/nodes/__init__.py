"""A node's way from its claim to its return."""
