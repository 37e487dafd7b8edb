"""What runs on a node, and how a command gets there."""
