"""Turns Python's own values, such as paths and timedeltas, into the JSON that the API takes."""

import enum
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from rayfleet.errors import InvalidInput
from rayfleet.storage.platforms import slashed


def to_json(value: object) -> bytes:
    try:
        return json.dumps(value, default=_plain, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"A value cannot be sent: {error}") from None


def _plain(value: Any) -> object:
    if isinstance(value, os.PathLike):  # it is meant for the node
        return slashed(os.fsdecode(value))
    if isinstance(value, bytes):
        return os.fsdecode(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)  # the same set must give the same spec
    # By shape, so that datetime, NumPy and pydantic need not be loaded.
    for method in ("_as_json", "total_seconds", "tolist", "dump"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Iterable):
        return list(value)
    if type(value).__module__ in ("datetime", "decimal", "uuid"):
        return str(value)
    raise TypeError(f"{value!r:.60} is a {type(value).__name__}; give text, a number, a list or a dict")
