"""Saves what an attempt leaves in its workspace: while it runs, when it asks, and at its end."""
