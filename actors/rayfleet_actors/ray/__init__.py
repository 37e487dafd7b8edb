"""Runs the head, the agents and the gateway as Ray actors. Nothing else in this package imports Ray."""
