"""Says at once what cannot be done from this computer, and what to do instead."""

import importlib.util
import sys

from rayfleet.errors import InvalidInput

_BY_URL = "A cluster that is up needs only its URL in RAYFLEET_CLUSTER, and a token in RAYFLEET_TOKEN."


def launcher_problem() -> str | None:
    """Say why Ray's cluster launcher, on which rayfleet's provider is built, cannot run here."""
    if sys.platform == "win32":
        return "Ray's cluster launcher does not run on Windows; use WSL"
    if importlib.util.find_spec("ray") is None:
        return "Ray is not installed; use Linux or a Mac with Apple silicon, where it comes with rayfleet"
    return None


def require_launcher(doing: str) -> None:
    if problem := launcher_problem():
        raise InvalidInput(f"Cannot {doing} here. {problem}. {_BY_URL}")
