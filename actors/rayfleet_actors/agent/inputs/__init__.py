"""Fetches inputs, keeps them on the node, and lends them to attempts."""
