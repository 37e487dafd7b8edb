"""Prepares a cluster file, and sets a cluster up and down from the user's machine."""

import importlib.resources


def example() -> str:
    """Give the file that `rayfleet init` writes. It is here so that it can be had without Ray."""
    return importlib.resources.files(__name__).joinpath("example.yaml").read_text("utf-8")
