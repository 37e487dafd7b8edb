"""An action's `inputs`, `outputs` and `sync`."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from rayfleet.errors import InvalidInput
from rayfleet.specs.fields import Seconds, Text

DEFAULT_SYNC = 300.0
# An input as the scheduler sees a local folder or file: the SDK uploads it, and names it by its content.
UPLOADED_INPUT = re.compile(r"tree:([0-9a-f]{64})")
ACTION_INPUT = re.compile(r"action:(.+)")
REMOTE_INPUT = re.compile(r"(https?|s3|gs)://.+", re.IGNORECASE)


def _inside_working_folder(path: str) -> str:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith(("/", "~")) or ".." in parts:
        raise InvalidInput(f"{path[:80]!r} leaves the working folder; give a relative path without '..'")
    return "/".join(parts) or "."


def _off(value: object) -> object:
    is_off = value is False or (isinstance(value, str) and value.strip().lower() == "off")
    return 0 if is_off else value  # YAML reads a bare `off` as false


InputName = Annotated[Text, AfterValidator(_inside_working_folder)]
OutputPattern = Annotated[Text, AfterValidator(_inside_working_folder)]
SyncInterval = Annotated[Seconds, BeforeValidator(_off), Field(ge=0)]  # 0 is `off`
