"""Reads the actions that a command line names, in files and flags, and says where a mistake stands."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rayfleet.cli.action_flags import flag_of, overlaid
from rayfleet.client.environment import complete_env
from rayfleet.client.inputs import local_path, named_inputs
from rayfleet.errors import InvalidInput
from rayfleet.specs.spelling import is_remote, respelt

if TYPE_CHECKING:
    from rayfleet.formats.documents import Document
    from rayfleet.specs.fields import FieldPath


class Batch:
    """The actions in `files`, with the `flags` laid over each; with no file, the flags are the action."""

    def __init__(self, files: Sequence[str], flags: Mapping[str, Any]) -> None:
        self._flags = _anchored(flags, Path()) if "volumes" in flags else dict(flags)
        if not files:  # a restart then lays the variables of --env-file over the action's own
            complete_env(self._flags)
        self._entries = [entry for file in files for entry in read_entries(file, _fields_of, self._flags)]
        self.specs = [entry.fields for entry in self._entries] if files else [self._flags]

    def check(self) -> None:
        """Raise the mistakes that can be found without the cluster."""
        from rayfleet.specs.action import ActionSpec

        with self.located():
            for index, spec in enumerate(self.specs):
                ActionSpec.parse(without_local_paths(spec), at=(index,))

    @contextmanager
    def located(self) -> Iterator[None]:
        """Name the flag, or the file and line, of each problem that is raised inside."""
        try:
            yield
        except InvalidInput as error:
            if problems := getattr(error, "problems", None):
                raise InvalidInput("\n".join(self._describe(*problem) for problem in problems)) from None
            raise

    def _describe(self, path: "FieldPath", message: str) -> str:
        from rayfleet.specs.fields import describe_problem

        index = 0
        inner = path
        if path and isinstance(path[0], int):
            index = path[0]
            inner = path[1:]
        inner = tuple(part for part in inner if part != "[key]")
        if self._is_in_a_flag(inner):
            keys = (part for part in inner[1:] if isinstance(part, str))
            return f"{' '.join([flag_of(str(inner[0])), *keys])}: {message}"
        if not self._entries:
            return describe_problem(inner, message)
        document, place, _ = self._entries[index]
        return f"{document.where((*place, *inner))}: {describe_problem(inner, message)}"

    def _is_in_a_flag(self, path: "FieldPath") -> bool:
        if not path or path[0] not in self._flags or path[0] == "command":
            return False
        typed = self._flags[str(path[0])]
        # A flag adds to a file's mapping, so the key tells where the problem stands.
        from_the_file = self._entries and isinstance(typed, dict) and len(path) > 1 and path[1] not in typed
        return not from_the_file


class Entry(NamedTuple):
    """An action or a service, and where it stands in its file."""

    document: "Document"
    place: "FieldPath"
    fields: dict[str, Any]


def read_entries(
    file: str, fields_of: Callable[[object], dict[str, Any]], flags: Mapping[str, Any]
) -> Iterator[Entry]:
    """Yield the file's entries, with the flags laid over each. `fields_of` refuses those of another kind."""
    from rayfleet.formats.documents import read_documents

    for document in read_documents(file):
        many = isinstance(document.data, list)
        for index, data in enumerate(document.data if many else [document.data]):
            place = (index,) if many else ()
            try:
                fields = overlaid(_anchored(fields_of(data), document.folder), flags)
            except InvalidInput as error:
                raise InvalidInput(f"{document.where(place)}: {error}") from None
            yield Entry(document, place, fields)


def without_local_paths(fields: dict[str, Any]) -> dict[str, Any]:
    """Make fields fit to be checked. A local input's path is never sent, so it need not even be Unicode."""
    inputs = fields.get("inputs")
    if not isinstance(inputs, dict):
        return fields
    sources = {name: "local" if local_path(source) else source for name, source in inputs.items()}
    return fields | {"inputs": sources}


def _fields_of(data: object) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise InvalidInput(f"an action is fields such as `command: python train.py`, not {data!r:.40}")
    if "cluster_name" in data:
        raise InvalidInput("this is a cluster file, not an action; give it to `rayfleet up` or --cluster")
    if data.keys() & {"autoscaling", "readiness", "keep_prefix"}:
        raise InvalidInput("this is a service, not an action; give it to `rayfleet service deploy -f`")
    return data


def _anchored(data: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Copy an action's fields, with the paths on this machine made absolute from `folder`."""
    fields = respelt(data)
    if "inputs" in fields:
        fields["inputs"] = named_inputs(fields["inputs"], folder)
    if isinstance(fields.get("code"), int | float):
        fields["code"] = str(fields["code"])
    anchors: dict[str, Callable[[str, Path], str]] = {
        "code": _code,
        "requirements": partial(_requirement, has_code="code" in fields),
        "volumes": _volume,
        "env_file": _absolute,
    }
    for name, anchor in anchors.items():
        value = fields.get(name)
        if isinstance(value, list):
            fields[name] = [anchor(item, folder) if _is_path(item) else item for item in value]
        elif _is_path(value):
            fields[name] = anchor(str(value), folder)
    return fields


def _absolute(path: str, folder: Path) -> str:
    return os.path.abspath(folder / os.path.expanduser(path))


def _code(text: str, folder: Path) -> str:
    return text if is_remote(text) else _absolute(text, folder)


def _volume(text: str, folder: Path) -> str:
    source, colon, rest = text.partition(":")
    return _absolute(source, folder) + colon + rest if source.startswith(".") else text


def _requirement(text: str, folder: Path, has_code: bool) -> str:
    from rayfleet.client.requirements import is_a_list

    if text.startswith("-r "):
        return f"-r {_requirement(text.removeprefix('-r ').strip(), folder, has_code)}"
    place = _absolute(text, folder)
    is_file = is_a_list(text, Path(place)) or ("." in text and os.path.isfile(place))
    in_code = has_code and not os.path.exists(place.partition("[")[0])  # as in uv.lock[cuda]
    return place if is_file and not in_code and not is_remote(text) else text


def _is_path(value: object) -> bool:
    if not isinstance(value, str) or not value or not value.isprintable():
        return False
    return not value.removeprefix("-r ").startswith("-")
