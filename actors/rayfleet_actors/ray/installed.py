"""Tells a long-lived actor that rayfleet was installed anew under it.

This module travels to nodes of the first release inside the agent's actor, so it imports no other of ours.
"""

import hashlib
import importlib.util
from pathlib import Path

_PACKAGES = ("rayfleet", "rayfleet_actors")


def installed_code() -> str:
    """Return a fingerprint of the source files on this machine, which changes with any installation."""
    digest = hashlib.sha256()
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        for file in sorted(Path(spec.origin).parent.rglob("*.py")):
            facts = file.stat()
            digest.update(repr((str(file), facts.st_size, facts.st_mtime_ns)).encode())
    return digest.hexdigest()
