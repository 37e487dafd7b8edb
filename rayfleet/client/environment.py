"""Completes an action's `env` from this machine: its variables, and its `.env` files."""

import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rayfleet.errors import InvalidInput
from rayfleet.specs.cautions import Caution
from rayfleet.specs.spelling import own_variable
from rayfleet.specs.variables import SET_BY_THE_FLEET


def complete_env(fields: dict[str, Any], is_service: bool = False) -> None:
    """Make `env` one mapping, and remove `env_file`. What has no known shape is the scheduler's to refuse."""
    env = fields.get("env")
    if isinstance(env, str):
        env = [env]
    if isinstance(env, list | tuple) and all(isinstance(entry, str) for entry in env):
        env = fields["env"] = dict(map(_pair, env))
    files = fields.pop("env_file", None)
    if files and isinstance(env, Mapping | None):
        reserved = SET_BY_THE_FLEET | {"PORT"} if is_service else SET_BY_THE_FLEET
        fields["env"] = _from_files(files, reserved, _secret_names(fields)) | dict(env or {})


def _pair(entry: str) -> tuple[str, str]:
    name, equals, value = entry.partition("=")
    return name, value if equals else own_variable(name)


def _from_files(files: object, reserved: set[str], secrets: Collection[str]) -> dict[str, str]:
    """Read the files in order. Runs on a laptop use them too, so a reserved variable is no mistake."""
    from rayfleet.formats.env_files import read_env_file

    variables: dict[str, str] = {}
    for file in files if isinstance(files, list | tuple) else [files]:
        if not isinstance(file, str | os.PathLike):
            raise InvalidInput(f"env_file: must be a path or a list of paths, not {file!r:.40}")
        try:
            variables = read_env_file(Path(os.path.expanduser(file)), variables)
        except InvalidInput as error:
            raise InvalidInput(f"env_file: {error}") from None
    for name in sorted(reserved & variables.keys()):
        warnings.warn(f"env_file: {name} is left out, as the fleet sets it", Caution, stacklevel=1)
    return {name: value for name, value in variables.items() if name not in reserved and name not in secrets}


def _secret_names(fields: Mapping[str, Any]) -> list[str]:
    """Name the variables that secrets set. A file's value for one must not be stored in the open."""
    secrets = fields.get("secrets")
    entries = secrets if isinstance(secrets, Mapping | list | tuple | set) else [secrets or ""]
    return [str(entry).partition("=")[0] for entry in entries]
