"""Replaces `requirements` that name a file on this machine by the lines of that file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from rayfleet.errors import InvalidInput
from rayfleet.formats.text import decode

_MOST_BYTES = 256 * 1024
_MOST_DEPTH = 8
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[=\s]+)(.+)")
_COMMENT = re.compile(r"(^|\s)#.*")


def inline_requirements(given: object, code: Path | None) -> object:
    """Put each file's lines in its place. A file is looked for here, and then in the `code` folder."""
    entries = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(entries, list | tuple):
        return given
    folders = [Path(), code] if code else [Path()]
    return [line for entry in entries for line in _lines(entry, folders, 0)]


def _lines(entry: object, folders: list[Path], depth: int) -> Iterator[object]:
    name = _file_name(entry)
    if name is None:
        yield entry
        return
    places = [folder / os.path.expanduser(name) for folder in folders]
    file = next((place for place in places if os.path.isfile(place)), places[0])
    if depth > _MOST_DEPTH:
        raise InvalidInput(f"requirements: {file} includes itself, or is over {_MOST_DEPTH} files deep")
    for line in _logical_lines(_read(file)):
        if _INCLUDE.fullmatch(line):
            yield from _lines(line, [file.parent], depth + 1)
        else:
            yield line


def _logical_lines(text: str) -> list[str]:
    """Join continued lines, and drop comments and empty lines, as pip does."""
    joined = "\n".join(text.splitlines()).replace("\\\n", " ")
    lines = (_COMMENT.sub("", line).strip() for line in joined.splitlines())
    return [line for line in lines if line]


def _file_name(entry: object) -> str | None:
    if isinstance(entry, os.PathLike):
        return os.fsdecode(entry)
    if not isinstance(entry, str) or "://" in entry:
        return None
    if include := _INCLUDE.fullmatch(entry.strip()):
        return include[1].strip("'\"")
    is_file = entry.lower().endswith((".txt", ".in")) and not entry.startswith("-")
    return entry if is_file else None


def _read(file: Path) -> str:
    try:
        with file.open("rb") as content:
            data = content.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"requirements: cannot read {file}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise InvalidInput(f"requirements: {file} is over {_MOST_BYTES // 1024} KiB; is it the right file?")
    return decode(data)
