"""Reads users' YAML and JSON files, and remembers the line of each field for error messages."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rayfleet.errors import InvalidInput
from rayfleet.formats.json_reader import read_json
from rayfleet.formats.text import decode_document
from rayfleet.formats.values import Place, Reading, loosely
from rayfleet.formats.yaml_reader import read_yaml, with_plain_indents

MOST_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Document:
    data: Any
    source: str  # the file, as the user named it
    folder: Path  # what its relative paths start from
    lines: dict[Place, int] = field(default_factory=dict, repr=False)

    def where(self, place: Place = ()) -> str:
        """Name the file and the line of a field, or of the nearest one around it."""
        wanted = loosely(place)
        while wanted and wanted not in self.lines:
            wanted = wanted[:-1]
        return f"{self.source}, line {self.lines[wanted]}" if wanted in self.lines else self.source

    @contextmanager
    def located(self) -> Iterator[None]:
        """Add the file and line to each problem of an InvalidFields raised inside."""
        try:
            yield
        except InvalidInput as error:
            from rayfleet.specs.fields import InvalidFields, describe_problem  # loads pydantic

            if isinstance(error, InvalidFields):
                problems = (f"{self.where(at)}: {describe_problem(at, text)}" for at, text in error.problems)
                error.args = ("\n".join(problems),)
            raise


def read_document(file: str | os.PathLike[str], *, cluster: bool = False) -> Document:
    """Read the one document in a file, or on standard input for `-`.

    With `cluster`, words outside `provider.fleet` get the types that Ray's own reader gives them.
    """
    first, *others = read_documents(file, cluster=cluster)
    if others:
        raise InvalidInput(f"{others[0].where()}: a second document starts here; keep one in a file")
    return first


def read_documents(file: str | os.PathLike[str], *, cluster: bool = False) -> list[Document]:
    """Read the YAML documents between `---` lines, or the JSON values, of a file. There is at least one."""
    piped = file == "-"
    source = "standard input" if piped else os.fspath(file)
    path = Path(os.path.expanduser(file))
    try:
        if piped:
            content = sys.stdin.buffer.read(MOST_BYTES + 1)
        else:
            with path.open("rb") as stream:
                content = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    is_regular_file = not piped and path.resolve().is_file()
    folder = path.absolute().parent if is_regular_file else Path.cwd()
    return parse_documents(content, source, folder, cluster=cluster)


def parse_documents(content: bytes, source: str, folder: Path, *, cluster: bool = False) -> list[Document]:
    if len(content) > MOST_BYTES:
        raise InvalidInput(f"{source} is over {MOST_BYTES // 2**20} MiB; split it into several files")
    text = _without_wrapping(decode_document(content, source))
    found = read_json(text, Reading(source, cluster)) or read_yaml(text, Reading(source, cluster))
    documents = [Document(data, source, folder, lines) for data, lines in found if data is not None]
    if not documents:
        raise InvalidInput(f"{source} is empty; write its fields as YAML or JSON")
    return documents


def plain_text(content: bytes, source: str) -> str:
    """Give a YAML file's text as it is parsed, for those who edit it."""
    return with_plain_indents(_without_wrapping(decode_document(content, source)))


def _without_wrapping(text: str) -> str:
    """Drop a Markdown fence around it all, and JSON's `//` lines. The other lines keep their numbers."""
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        text = re.sub("```.*", "", text.rstrip().removesuffix("```"), count=1)
    starts_like_json = re.match(r"(?:\s|//.*+)*+[{\[]", text)
    if starts_like_json:
        text = re.sub(r"(?m)^[ \t]*//.*", "", text)
    return text
