"""Paths and causes, as the notices about outputs give them."""

from rayfleet_actors.agent.saving.listing import inner


def named(path: str) -> str:
    """Quote a snapshot's path, whatever bytes it has."""
    return repr(inner(path)[:200] or ".")


def cause_of(error: Exception) -> str:
    text = (str(error) or type(error).__name__)[:1000].rstrip(". ")
    return text.encode(errors="backslashreplace").decode()
