"""How users may write a field. It loads no model, so the command line stays quick."""

import os
import re
from collections.abc import Mapping
from typing import Any

from rayfleet.errors import InvalidInput

CLUSTER_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}")
_REMOTE = re.compile(r"[A-Za-z][A-Za-z0-9+]*://|sha256:[0-9a-f]{64}$")


def field_name(key: object) -> str:
    """Spell a field as the models do. Users may write it in any case, and with `-` for `_`."""
    return str(key).strip().lower().replace("-", "_")


def respelt(data: Mapping[Any, Any]) -> dict[str, Any]:
    """Copy fields under the models' spelling. One that is given twice keeps its own, to be refused."""
    fields: dict[str, Any] = {}
    for key, value in data.items():
        name = field_name(key)
        fields[key if name in data or name in fields else name] = value
    return fields


def is_remote(text: str) -> bool:
    """Say whether a text is a URL or an upload's digest, and so no path on this machine."""
    return bool(_REMOTE.match(text))


def own_variable(name: str) -> str:
    """Read the variable of this process that a bare NAME in `env` stands for."""
    if name not in os.environ:
        raise InvalidInput(f"env: {name[:60]} is not set here; export it, or write {name[:60]}=VALUE")
    return os.environ[name]
