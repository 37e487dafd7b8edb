"""Replaces `requirements` that name a file on this machine by the lines of that file."""

import os
import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from rayfleet.client.projects import lines_for_project
from rayfleet.errors import InvalidInput
from rayfleet.formats.text import decode, read_bounded
from rayfleet.specs.requirements import (
    MOST_LINES,
    Local,
    ProjectEntry,
    logical_lines,
    names_a_list,
    project_entry,
    read_line,
    refuse_other_tools,
)
from rayfleet.storage.platforms import slashed

_MOST_BYTES = 256 * 1024
_MOST_DEPTH = 8
_MOST_FILES = 100
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[=\s]+)(.+)")


def inline_requirements(given: object, code: Path | None, code_is_remote: bool = False) -> object:
    """Put each file's lines in its place. A file is looked for here, and then in the `code` folder.

    One that is not here may be in an archive that the node fetches, and is then left for the node.
    """
    entries = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(entries, list | tuple):
        return given
    folders = _folders(code)
    reader = _Reader(code, code_is_remote)
    lines: list[object] = []
    try:
        for entry in entries:
            if project := _project_of(entry, folders):
                lines += lines_for_project(project, code, code_is_remote)
                continue
            file = _file_of(entry, folders)
            if file is None:
                lines.append(_as_line(entry))
            elif code_is_remote and not os.path.exists(file):
                lines.append(entry)
            else:
                lines += reader.lines(file, 0)
    except InvalidInput as error:
        raise InvalidInput(f"requirements: {error}") from None
    return lines


def _as_line(entry: object) -> object:
    """Spell an entry for the node."""
    if isinstance(entry, os.PathLike):  # a package's `pkg` alone would be looked up in the index
        return slashed(os.path.abspath(entry))
    is_one_line = isinstance(entry, str) and "\n" not in entry  # in several, a backslash joins them
    return slashed(str(entry)) if is_one_line else entry


def projects_in(given: object, code: Path | None) -> list[ProjectEntry]:
    entries = given if isinstance(given, list | tuple) else [given]
    return [project for entry in entries if (project := _project_of(entry, _folders(code)))]


def _folders(code: Path | None) -> list[Path]:
    return [Path(), code] if code else [Path()]


def _project_of(entry: object, folders: list[Path]) -> ProjectEntry | None:
    """Give the project's file that an entry names, with its absolute path if it is in one of the folders."""
    if not isinstance(entry, str | os.PathLike):
        return None
    text = os.fsdecode(entry).strip()
    include = _INCLUDE.fullmatch(text)
    name = Path(os.path.expanduser(include[1].strip("'\"") if include else text))
    named = project_entry(name.name)
    if named is None or "://" in text or "\n" in text:
        return None
    path = name.with_name(named.path)
    found = (os.path.abspath(folder / path) for folder in folders if os.path.isfile(folder / path))
    return named._replace(path=next(found, path.as_posix()))


def is_a_list(name: str, place: Path) -> bool:
    """Say whether an entry is a file of requirements, by its name or else by what is at its place."""
    if names_a_list(name) or project_entry(name):
        return True
    if not re.search(r"[./]|^req", name) or not os.path.isfile(place):
        return False  # a program called `black` is no list
    return not re.search(r"\.(whl|zip|tar|t[gbx]z|gz|bz2|xz)$", name)


def _file_of(entry: object, folders: list[Path]) -> Path | None:
    if not isinstance(entry, str | os.PathLike):
        return None
    text = os.fsdecode(entry).strip()
    if "://" in text or "\n" in text:
        return None
    include = _INCLUDE.fullmatch(text)
    name = include[1].strip("'\"") if include else text
    places = [folder / os.path.expanduser(name) for folder in folders]
    file = next((place for place in places if os.path.isfile(place)), places[0])
    if isinstance(entry, os.PathLike):
        return file if not os.path.exists(file) or is_a_list(f"./{name}", file) else None
    return file if include or is_a_list(name, file) else None


class _Reader:
    """Reads the files of one action, and those that they include."""

    def __init__(self, code: Path | None, code_is_remote: bool) -> None:
        self._code = code
        self._code_is_remote = code_is_remote
        self._files_read = 0

    def lines(self, file: Path, depth: int) -> Iterator[str]:
        self._files_read += 1
        if depth > _MOST_DEPTH or self._files_read > _MOST_FILES:
            limit = f"{_MOST_DEPTH} files deep or {_MOST_FILES} in all"
            raise InvalidInput(f"{file} includes itself, or the files are over {limit}")
        if file.name == "pyproject.toml":
            yield from lines_for_project(ProjectEntry(os.path.abspath(file), ()), self._code, False)
            return
        refuse_other_tools(file.name)
        for number, line in logical_lines(decode(read_bounded(file, _MOST_BYTES))):
            if _INCLUDE.fullmatch(line) and (included := _file_of(line, [file.parent])):
                yield from self.lines(included, depth + 1)
                continue
            try:
                yield self._anchored(line, file.parent)
            except InvalidInput as error:
                raise InvalidInput(f"{file}, line {number}: {error}") from None

    def _anchored(self, line: str, folder: Path) -> str:
        """Check a file's line. pip looks for constraints and links beside the file, which it will not see."""
        for path, role in _paths_of(line):
            beside = os.path.abspath(folder / path)
            is_beside = role in ("constraint", "find_links") and os.path.exists(beside)
            if is_beside and not self._code_has_its_own(path, beside):
                return with_path(line, path, beside)
        return line

    def _code_has_its_own(self, path: str, beside: str) -> bool:
        """Say whether the path may be found in the code, while what is beside the file will not be sent."""
        if self._code is None:
            return self._code_is_remote
        is_sent = Path(beside).is_relative_to(os.path.abspath(self._code))
        return not is_sent and os.path.exists(self._code / path)


@lru_cache(maxsize=MOST_LINES)  # each action of a sweep has the same file
def _paths_of(line: str) -> tuple[Local, ...]:
    return read_line(line)


def with_path(line: str, old: str, new: str) -> str:
    """Replace a path in a line. One that is spelt in another way, as in a `file:` URL, is left alone."""
    quoted = shlex.quote(new) if line.startswith("-") else new
    whole = rf"""(?:^|(?<=[\s=])|(?<=^-[cef]))(['"]?){re.escape(old)}\1(?=$|[\s;\[])"""
    return re.sub(whole, lambda _: quoted, line, count=1)
