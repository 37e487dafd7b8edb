"""Reads users' YAML and JSON, and remembers the line of each field for error messages.

A bare word stays text unless its value would be written the same way again, so `no`, `1.10`, `007` and
`22:22` reach a command unchanged. The models turn text into a number or a boolean where they expect one.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rayfleet.errors import InvalidInput
from rayfleet.specs.spelling import field_name

MOST_BYTES = 16 * 2**20
MOST_DEPTH = 40
MOST_VALUES = 2_000_000  # with aliases expanded
_MOST_EXPANDED_CHARACTERS = 8 * MOST_BYTES

_Place = tuple[str | int, ...]
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONSTANTS = {"true": True, "false": False} | dict.fromkeys(("", "~", "null", "Null", "NULL"))
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?[0-9]{1,17}\.[0-9]{1,17}")
_INDENT = re.compile(r"^[ \t\xa0]+(?=[^\s#])", re.MULTILINE)
_YAML_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Document:
    data: Any
    source: str  # the file, as the user named it
    folder: Path  # what its relative paths start from
    lines: dict[_Place, int] = field(default_factory=dict, repr=False)

    def where(self, place: _Place = ()) -> str:
        """The file and the line of a field, or of the nearest one around it."""
        wanted = _loosely(place)
        while wanted and wanted not in self.lines:
            wanted = wanted[:-1]
        return f"{self.source}, line {self.lines[wanted]}" if wanted in self.lines else self.source

    @contextmanager
    def located(self) -> Iterator[None]:
        """Adds the file and line to each problem of an InvalidFields raised inside."""
        try:
            yield
        except InvalidInput as error:
            from rayfleet.specs.fields import InvalidFields, describe_problem  # loads pydantic

            if isinstance(error, InvalidFields):
                problems = (f"{self.where(at)}: {describe_problem(at, text)}" for at, text in error.problems)
                error.args = ("\n".join(problems),)
            raise


def read_document(file: str | os.PathLike[str], *, cluster: bool = False) -> Document:
    """The one document in a file, or on standard input for `-`.

    With `cluster`, words outside `provider.fleet` get the types that Ray's own reader gives them.
    """
    first, *others = read_documents(file, cluster=cluster)
    if others:
        raise InvalidInput(f"{others[0].where()}: a second document starts here; keep one in a file")
    return first


def read_documents(file: str | os.PathLike[str], *, cluster: bool = False) -> list[Document]:
    """At least one: YAML documents between `---` lines, or JSON values one after another."""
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
    folder = path.absolute().parent if not piped and path.resolve().is_file() else Path.cwd()
    return parse_documents(content, source, folder, cluster=cluster)


def parse_documents(content: bytes, source: str, folder: Path, *, cluster: bool = False) -> list[Document]:
    if len(content) > MOST_BYTES:
        raise InvalidInput(f"{source} is over {MOST_BYTES // 2**20} MiB; split it into several files")
    text = _without_wrapping(decode(content, source))
    text = _json_as_yaml(text) or _with_plain_indents(text)
    try:
        found = list(_Builder(text, source, cluster).documents())
    except yaml.MarkedYAMLError as error:
        raise InvalidInput(_explain(error, text, source)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise InvalidInput(f"{source}, line {line}: has a control character; remove it") from None
    if documents := [Document(data, source, folder, lines) for data, lines in found if data is not None]:
        return documents
    raise InvalidInput(f"{source} is empty; write its fields as YAML or JSON")


def plain_text(content: bytes, source: str) -> str:
    """A YAML file's text as it is parsed, for those who edit it."""
    return _with_plain_indents(_without_wrapping(decode(content, source)))


def decode(content: bytes, source: str) -> str:
    """Any usual encoding and line end, as text with newlines."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        # Windows' own encoding is assumed only where nothing in the file is UTF-8.
        text = content.decode("cp1252", "replace")
        if "\ufffd" in text or "\0" in text or not content.decode("utf-8", "ignore").isascii():
            line = content.count(b"\n", 0, error.start) + 1
            raise InvalidInput(f"{source}, line {line}: is not text; save it as UTF-8") from None
    text = re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a\0")
    return re.sub(r"(?m)^\ufeff+", "", text)  # files joined by `cat` have several


def _without_wrapping(text: str) -> str:
    """Drops a Markdown fence around it all and JSON's `//` lines, and keeps the numbers of the others."""
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        text = re.sub("```.*", "", text.rstrip().removesuffix("```"), count=1)
    if re.match(r"(?:\s|//.*+)*+[{\[]", text):
        text = re.sub(r"(?m)^[ \t]*//.*", "", text)
    return text


def _json_as_yaml(text: str) -> str | None:
    """JSON, with its lines kept, mended where it is not YAML; None for anything else."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    decoder, at = json.JSONDecoder(), 0
    values: list[str] = []
    try:
        while start := re.compile(r"\S").search(text, at):
            end = decoder.raw_decode(text, start.start())[1]
            before, value, at = text[at : start.start()], text[start.start() : end], end
            if values and "\n" not in before:
                return None
            values.append("\n" * before.count("\n") + "--- " + value.replace("\t", " "))
    except (ValueError, RecursionError):
        return None

    def mend(match: re.Match[str]) -> str:
        character = json.loads(f'"{match[0]}"')
        return match[0] if character == "\\" else f"\\U{ord(character):08x}"

    unlike_yaml = r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[\x7f-\x9f\u2028\u2029\ufffe\uffff]"
    return re.sub(unlike_yaml, mend, "".join(values))


def _with_plain_indents(text: str) -> str:
    """No-break spaces come from web pages. Tabs are taken only where no line is indented by spaces."""
    only_tabs = not any(indent.startswith(" ") for indent in _INDENT.findall(text))
    plain = str.maketrans({"\xa0": " ", "\t": "  " if only_tabs else "\t"})
    text = re.sub(r"(?m)^\t[ \t]*(?=#|$)", "", text)
    text = re.sub(r"(?m)^([ \t\xa0-]*+[\w.-]++:)\xa0", r"\1 ", text)
    return _INDENT.sub(lambda indent: indent[0].translate(plain), text)


def _explain(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    unclosed = "quoted" in (error.context or "") or "simple key" in (error.context or "")
    mark = error.context_mark if unclosed else error.problem_mark
    lines = text.rstrip("\n").split("\n")
    number = min(mark.line + 1 if mark else 1, len(lines))
    if re.match(r" *\t", lines[number - 1]):
        fix = "indent with spaces, not tabs"
    elif "mapping values" in (error.problem or ""):
        fix = "check the indentation, and put quotes around a value with ': ' in it"
    else:
        fix = "check the indentation, quotes and brackets there"
    return f"{source}, line {number}: is not valid YAML or JSON ({error.problem}); {fix}"


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _loosely(place: _Place) -> _Place:
    return tuple(field_name(part) if isinstance(part, str) else part for part in place)


class _Builder:
    """Builds values from the parser's events, so that a limit is met before its cost is paid."""

    def __init__(self, text: str, source: str, cluster: bool) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _Parser)
        self._source, self._cluster = source, cluster
        self._anchors: dict[str, Any] = {}
        self._lines: dict[_Place, int] = {}
        self._values = self._characters = 0

    def documents(self) -> Iterator[tuple[Any, dict[_Place, int]]]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._lines = {}
                yield self._value(event, ()), self._lines

    def _refuse(self, event: Any, problem: str) -> InvalidInput:
        return InvalidInput(f"{self._source}, line {_line_of(event)}: {problem}")

    def _count(self, event: Any, depth: int, characters: int) -> None:
        self._values += 1
        self._characters += characters
        if depth > MOST_DEPTH:
            raise self._refuse(event, f"is nested more than {MOST_DEPTH} deep; flatten it")
        if self._values > MOST_VALUES or self._characters > _MOST_EXPANDED_CHARACTERS:
            limit = f"{MOST_VALUES:,} values or {_MOST_EXPANDED_CHARACTERS // 2**20} MiB"
            raise self._refuse(event, f"is over {limit} with its aliases expanded; split the file")

    def _value(self, event: Any, place: _Place) -> Any:
        self._lines.setdefault(_loosely(place), _line_of(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refuse(event, f"*{event.anchor:.40} names no earlier anchor; for text, quote it")
            return self._copy(event, self._anchors[event.anchor], len(place))
        self._count(event, len(place), 0)
        tag = (event.tag or "").removeprefix(_YAML_TAG)
        if tag not in ("", "str", "int", "float", "bool", "null", "map", "seq"):
            raise self._refuse(event, f"the tag {tag[:40]!r} is not supported; for text, quote it")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if tag == "str" or (event.style and not tag) else self._word(event, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*place, index)) for index, item in enumerate(self._children())]
        else:
            value = self._mapping(place)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, place: _Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key in self._children():
            if not isinstance(key, yaml.ScalarEvent):
                raise self._refuse(key, "a field's name must be text; quote a value that starts with {")
            if key.value in own:
                raise self._refuse(key, f"{key.value[:40]!r} is given twice; keep one")
            self._lines[_loosely((*place, key.value))] = _line_of(key)
            if key.value != "<<" or key.style:
                own[key.value] = self._value(next(self._events), (*place, key.value))
                continue
            bases = self._value(next(self._events), (*place, key.value))
            for base in bases if isinstance(bases, list) else [bases]:
                if not isinstance(base, dict):
                    raise self._refuse(key, "<< merges mappings; give it an alias such as *defaults")
                merged = base | merged
        return merged | own

    def _copy(self, event: Any, value: Any, depth: int) -> Any:
        self._count(event, depth, len(value) if isinstance(value, str) else 0)
        if isinstance(value, dict):
            self._characters += sum(map(len, value))
            return {key: self._copy(event, item, depth + 1) for key, item in value.items()}
        return [self._copy(event, item, depth + 1) for item in value] if isinstance(value, list) else value

    def _word(self, event: Any, place: _Place) -> Any:
        word: str = event.value
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if _INTEGER.fullmatch(word):
            return int(word)
        if _DECIMAL.fullmatch(word) and repr(float(word)) == word:
            return float(word)
        if self._cluster and place[:2] != ("provider", "fleet") and re.fullmatch(r"[\w.+-]{1,30}", word):
            try:
                typed = yaml.safe_load(word)
            except (ValueError, yaml.YAMLError):
                return word
            return typed if isinstance(typed, int | float) else word
        return word
