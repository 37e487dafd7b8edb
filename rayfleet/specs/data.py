"""An action's `inputs`, `outputs` and `sync`."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from rayfleet.errors import InvalidInput
from rayfleet.specs.fields import Seconds, Text, one_or_many

DEFAULT_SYNC = 300.0
MOST_INPUTS = 256
MOST_OUTPUTS = 256
# The `outputs` of the kind `jupyter`: all but hidden files. They hold only where they can be kept.
ALL_VISIBLE = "[!.]*"
_SHORTEST_SYNC = 0.1
_LONGEST_NAME = 255  # in bytes, of one part of a path: Linux's own limit
_LONGEST_PATH = 1000

# An input as the scheduler sees a local folder or file: the SDK uploads it, and names it by its content.
UPLOADED_INPUT = re.compile(r"tree:([0-9a-f]{64})")
# Certain saved outputs. A service keeps its `action:` inputs so, as it outlives the actions that made them.
SNAPSHOT_INPUT = re.compile(r"snapshot:([0-9a-f]{64})")
ACTION_INPUT = re.compile(r"action:\s*(\S.*)")
REMOTE_INPUT = re.compile(r"(https?|s3|gs)://.+", re.IGNORECASE)
_SOURCES = (UPLOADED_INPUT, SNAPSHOT_INPUT, ACTION_INPUT, REMOTE_INPUT)


def is_known_source(source: str) -> bool:
    """Say whether the head can make an input of this. Anything else is a path on its user's computer."""
    return any(pattern.fullmatch(source) for pattern in _SOURCES)


def source_problem(inputs: Mapping[str, str]) -> str | None:
    """Say why the head cannot make an input of one of these sources, if it cannot."""
    choices = "an s3://, gs:// or https:// URL, or action:NAME"
    for name, source in inputs.items():
        if is_known_source(source):
            continue
        if "://" in source:
            return f"{name!r} has a URL of an unknown kind; give {choices}"
        return f"{name!r} is a path, which must be sent by the SDK or CLI; from elsewhere give {choices}"
    return None


def source_actions(inputs: Mapping[str, str]) -> dict[str, str]:
    """Give, by input, the id or name of the action whose outputs it is."""
    matches = {name: ACTION_INPUT.fullmatch(source) for name, source in inputs.items()}
    return {name: match[1] for name, match in matches.items() if match}


def _inside_working_folder(path: str) -> str:
    """Tidy a relative path, so that `./out/` and `out` are the same."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith(("/", "~/")) or path == "~" or ".." in parts:
        raise InvalidInput(f"{path[:80]!r} leaves the working folder; give a relative path without '..'")
    if not path.strip():
        raise InvalidInput("is empty; give a path in the working folder")
    if len(path) > _LONGEST_PATH or any(len(part.encode()) > _LONGEST_NAME for part in parts):
        raise InvalidInput(f"{path[:40]!r}... is too long for a file's name; shorten it")
    return "/".join(parts) or "."


def _input_name(name: str) -> str:
    tidy = _inside_working_folder(name)
    if tidy == ".":
        raise InvalidInput("an input cannot be the working folder itself; give it a name, or use code")
    return tidy


def _output_pattern(pattern: str) -> str:
    if "RAYFLEET_OUTPUT_DIR" in pattern:
        raise InvalidInput("what is in $RAYFLEET_OUTPUT_DIR is always kept; remove this")
    return _inside_working_folder(pattern)


def _source(source: str) -> str:
    if not source.strip():
        raise InvalidInput("is empty; give a folder, a file, a URL or action:NAME")
    return source


def _named_sources(value: object) -> object:
    """Accept a list of NAME=SOURCE too, and refuse two spellings of one name."""
    value = one_or_many(value)
    if isinstance(value, list) and all(isinstance(item, str) and "=" in item for item in value):
        pairs = [item.split("=", 1) for item in value]
    elif isinstance(value, Mapping):
        pairs = [[name, source] for name, source in value.items()]
    else:
        raise InvalidInput("must be a mapping of names to sources, such as corpus: ../corpus")
    if len(pairs) > MOST_INPUTS:
        raise InvalidInput(f"an action takes at most {MOST_INPUTS}; put them in one folder")
    _refuse_overlaps(str(name) for name, _ in pairs)
    return dict(pairs)


def _refuse_overlaps(names: Iterable[str]) -> None:
    paths = sorted(PurePosixPath(name) for name in names)
    for outer, inner in pairwise(paths):
        if inner == outer:
            raise InvalidInput(f"{str(inner)!r} is given twice; keep one")
        if outer.parts and inner.is_relative_to(outer):
            raise InvalidInput(f"{str(inner)!r} lies in {str(outer)!r}, which is read-only; rename one")


def check_apart(inputs: Iterable[str], outputs: Iterable[str]) -> None:
    """Refuse an output that lies in an input, where nothing can be written."""
    names = {PurePosixPath(name) for name in inputs}
    for pattern in outputs:
        path = PurePosixPath(pattern)
        if clash := names.intersection((path, *path.parents)):
            raise InvalidInput(
                f"outputs: {pattern!r} is in the input {str(clash.pop())!r}, which is read-only; "
                "write to another folder, or use resume_from to go on with an action's outputs"
            )


def _off(value: object) -> object:
    is_off = value is False or (isinstance(value, str) and value.strip().lower() == "off")
    return 0 if is_off else value  # YAML reads a bare `off` as false


def _long_enough(seconds: float) -> float:
    if 0 < seconds < _SHORTEST_SYNC:
        raise InvalidInput(f"must be {_SHORTEST_SYNC}s or more, or off")
    return seconds


_InputName = Annotated[Text, AfterValidator(_input_name)]
_Source = Annotated[Text, AfterValidator(_source)]
_OutputPattern = Annotated[Text, AfterValidator(_output_pattern)]

Inputs = Annotated[
    dict[_InputName, _Source], BeforeValidator(_named_sources), WithJsonSchema({"type": ["object", "array"]})
]
Outputs = Annotated[
    list[_OutputPattern],
    Field(max_length=MOST_OUTPUTS),
    BeforeValidator(one_or_many),
    WithJsonSchema({"type": ["string", "array"]}),
]
SyncInterval = Annotated[  # 0 is `off`
    Seconds,
    BeforeValidator(_off),
    AfterValidator(_long_enough),
    WithJsonSchema({"type": ["string", "number", "boolean"], "examples": ["5m", "off"]}),
]
