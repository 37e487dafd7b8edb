"""Messages as Python's built-in values, which every release can unpickle whatever its classes are called.

This module travels to nodes of the first release inside the agent's actor, so it imports no other of ours.
"""

import dataclasses
from typing import Any

Reply = dict[str, Any]  # {"value": ...}, or {"errors": [class names], "message": ...}

_SCALARS = (str, int, float, bytes, type(None))


def plain(value: Any) -> Any:
    """Turn dataclasses and specs into dictionaries, and named tuples into tuples, at any depth."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, dict):
        # Most fields are scalars under a name, and two calls for each would be most of a message's cost.
        return {
            key if isinstance(key, str) else plain(key): item if isinstance(item, _SCALARS) else plain(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    return value.dump()


def reply_with_value(value: object) -> Reply:
    return {"value": plain(value)}


def reply_with_error(error: Exception) -> Reply:
    """Name the error's class and all its bases, so that the caller can raise the closest that it knows."""
    return {"errors": [kind.__name__ for kind in type(error).__mro__], "message": str(error)}
