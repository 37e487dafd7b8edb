"""How users may write `inputs`. It loads no model, so the command line stays quick."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rayfleet.errors import InvalidInput
from rayfleet.storage.platforms import slashed

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]*://")
_STORED = re.compile(r"action:|(tree|snapshot):[0-9a-f]{64}$")


def local_path(source: object) -> Path | None:
    """Give the path on this machine that a source stands for, unless it is a URL or is on the cluster."""
    if isinstance(source, int | float) and not isinstance(source, bool):
        source = str(source)  # YAML reads a folder called 2024 as a number
    if isinstance(source, str) and (not source or _URL.match(source) or _STORED.match(source)):
        return None
    return Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None


def named_inputs(given: Any, folder: Path) -> Any:
    """Make a dict of sources by name, from a dict, from one source, or from a list of `[NAME=]SOURCE`.

    Relative paths start from `folder`. What has none of these shapes is left for the scheduler to refuse.
    """
    if isinstance(given, str | os.PathLike) or _is_action(given):
        given = [given]
    if not isinstance(given, Mapping | list | tuple | set):
        return given
    inputs: dict[Any, Any] = {}
    for item in [given] if isinstance(given, Mapping) else given:
        pairs = item.items() if isinstance(item, Mapping) else [_pair(item, folder)]
        for key, source in pairs:
            name = slashed(key) if isinstance(key, os.PathLike) else key
            anchored = _anchored(source, folder)
            if inputs.setdefault(name, anchored) != anchored:
                raise InvalidInput(f"inputs: two are named {name!r}; give each its own name, as NAME=SOURCE")
    return inputs


def _is_action(source: object) -> bool:
    return hasattr(source, "id")  # an Action or a Result


def _anchored(source: Any, folder: Path) -> object:
    if _is_action(source):
        return f"action:{source.id}"
    path = local_path(source)
    # Not abspath, which would cancel `..` against a link.
    return source if path is None else str((folder / path).absolute())


def _pair(item: Any, folder: Path) -> tuple[str, object]:
    """Split `NAME=SOURCE`. A URL, or a path that exists, may have a `=` of its own."""
    if _is_action(item):
        return item.name or item.id, item
    path = local_path(item)
    if isinstance(item, str) and "=" in item and path and not os.path.exists(folder / path):
        name, _, source = item.partition("=")
        return name, source
    name = os.path.basename(os.path.abspath(folder / path)) if path else _last_part(item)
    if not name:
        raise InvalidInput(f"inputs: {item!r:.60} has no last part to be named by; write NAME=SOURCE")
    return name, item


def _last_part(source: object) -> str:
    if not isinstance(source, str):
        return ""
    if source.startswith("action:"):
        return source.removeprefix("action:")
    if source.lower().startswith("http"):
        source = unquote(re.split("[?#]", source)[0])
    return source.rstrip("/").rpartition("/")[2]
