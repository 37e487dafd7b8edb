"""Prepares a cluster file, and sets a cluster up and down from the user's machine."""
