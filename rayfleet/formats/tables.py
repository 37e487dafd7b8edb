"""Nodes and actions as CSV, the way spreadsheets save it."""

import csv
import difflib
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar
from unicodedata import normalize

from rayfleet.errors import InvalidInput
from rayfleet.formats.text import decode_document
from rayfleet.protocol.catalog import CardOffer
from rayfleet.specs.action import MOST_GPUS, ActionSpec
from rayfleet.specs.units import parse_mib, parse_seconds

MOST_BYTES = 64 * 2**20
_MOST_TITLE_ROWS = 30
_SHARED = ("name", "cpus", "memory", "gpus", "gpu_memory", "gpu_model")
_TIMES = ("submit_at", "duration")
_ACTION_COLUMNS = (*_SHARED, *_TIMES, "split", "node", "spot", "project", "priority", "preemptible")
_NUMERIC = {"cpus", "memory", "gpus", "gpu_memory", "priority", *_TIMES}
_NOTHING = {"-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "none", "null", "\\n"}
_ZERO = re.compile(r"0+(\.0*)?\s*[a-z]*", re.IGNORECASE)
_UNIT_IN_HEADER = re.compile(r"(.*?)_([kmgt]i?b|s|sec|seconds|min|minutes|h|hours)")

T = TypeVar("T")
_Row = dict[str, str]


@dataclass(frozen=True)
class NodeRow:
    name: str
    cpus: float
    memory_mib: int
    cards: tuple[CardOffer, ...]


@dataclass(frozen=True)
class ActionRow:
    name: str
    spec: ActionSpec
    submit_at: float | None
    duration: float | None


@dataclass(frozen=True)
class Table(Generic[T]):
    rows: list[T]
    notes: list[str]  # on what was left out


def read_nodes(path: Path) -> Table[NodeRow]:
    return _read(path, _SHARED, _node)


def read_actions(path: Path, *, timed: bool = False) -> Table[ActionRow]:
    """With `timed`, each row needs a `submit_at` and a `duration`."""
    specs: dict[tuple[tuple[str, str], ...], ActionSpec] = {}
    dated: set[bool] = set()

    def action(row: _Row) -> ActionRow:
        fields = {name: text for name, text in row.items() if name not in ("name", *_TIMES)}
        if _ZERO.fullmatch(fields.get("gpu_memory", "")) and _ZERO.fullmatch(fields.get("gpus", "0")):
            del fields["gpu_memory"]
        if _ZERO.fullmatch(fields.get("memory", "")):
            del fields["memory"]
        if (spec := specs.get(key := tuple(fields.items()))) is None:
            spec = specs[key] = ActionSpec.parse(fields)
        if spec.gpu_memory == "auto":
            raise InvalidInput("gpu_memory: auto needs measured runs; give a size")
        if not timed:
            return ActionRow(row["name"], spec, None, None)
        dated.add(date := bool(re.match(r"[0-9]{4}-", row.get("submit_at", ""))))
        if len(dated) > 1:
            raise InvalidInput("submit_at: mixes dates with times from the start; keep to one of them")
        submit_at = _cell(row, "submit_at", _date if date else _seconds)
        return ActionRow(row["name"], spec, submit_at, _cell(row, "duration", _seconds))

    return _read(path, _ACTION_COLUMNS, action, unused=() if timed else _TIMES)


def _node(row: _Row) -> NodeRow:
    """Cards that differ are listed one by one, as in `8GiB|16GiB`."""
    spec = ActionSpec.parse({name: row[name] for name in ("cpus", "gpus", "gpu_model") if name in row})
    if spec.cpus is None:
        raise InvalidInput("cpus: is missing; fill it in")
    sizes = []
    if spec.gpus or not _ZERO.fullmatch(row.get("gpu_memory", "0")):
        sizes = _cell(row, "gpu_memory", lambda text: [parse_mib(size) for size in text.split("|")])
    count, models = len(sizes) if spec.gpus is None else spec.gpus, spec.gpu_model or [""]
    if count == "all" or count > MOST_GPUS:
        raise InvalidInput(f"gpus: give the number of the node's cards, up to {MOST_GPUS}")
    for column, values in (("gpu_memory", sizes), ("gpu_model", models)):
        if len(values) not in (1, count):
            raise InvalidInput(f"{column}: has {len(values)} values for {count} cards; give one, or one each")
    cards = tuple(CardOffer(models[at % len(models)], sizes[at % len(sizes)]) for at in range(count))
    return NodeRow(row["name"], spec.cpus, _cell(row, "memory", parse_mib), cards)


def _cell(row: _Row, column: str, parse: Callable[[str], T]) -> T:
    if column not in row:
        raise InvalidInput(f"{column}: is missing; fill it in")
    try:
        return parse(row[column])
    except InvalidInput as error:
        raise InvalidInput(f"{column}: {error}") from None


def _seconds(text: str) -> float:
    if clock := re.fullmatch(r"([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]{1,9})?)", text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    return parse_seconds(text)


def _date(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(f"{text[:40]!r} is not a date; write it like 2026-03-01 14:30:00") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _read(
    path: Path, columns: Sequence[str], parse: Callable[[_Row], T], unused: Sequence[str] = ()
) -> Table[T]:
    delimiter, header, records = _from_header(_text(path), path, columns)
    titles = [_title(cell) for cell in header]
    notes = [f"{path}: {note}" for note in _check_header(header, columns, unused, path)]
    rows, lines = [], dict[str, int]()
    for line, cells in records:
        if not any(cells) or cells == header or (cells[0].startswith(("#", "```")) and not any(cells[1:])):
            continue
        try:
            if any(cells[len(header) :]):
                raise InvalidInput(
                    f"has more cells than the header; put quotes around one with {delimiter!r} in it"
                )
            row = {
                name: _number(text, name, unit, delimiter) if name in _NUMERIC else text
                for (name, unit), text in zip(titles, cells, strict=False)
                if name in columns and text and (name in ("name", "project") or text.lower() not in _NOTHING)
            }
            if (name := _cell(row, "name", str)).lower().rstrip(":") in ("total", "grand total"):
                notes.append(f"{path}, line {line}: left out the row of totals")
            elif lines.setdefault(name, line) != line:
                raise InvalidInput(f"name: {name[:40]!r} is also on line {lines[name]}; give each its own")
            else:
                rows.append(parse(row))
        except InvalidInput as error:
            raise InvalidInput(f"{path}, line {line}: {error}") from None
    return Table(rows, notes)


def _text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MOST_BYTES:
        raise InvalidInput(f"{path} is over {MOST_BYTES // 2**20} MiB; use a part of it")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidInput(f"{path} is a workbook; save its sheet as CSV")
    return decode_document(content, str(path))


def _from_header(
    text: str, path: Path, columns: Sequence[str]
) -> tuple[str, list[str], Iterator[tuple[int, list[str]]]]:
    """The delimiter, the header and the rows after it. Titles and Excel's `sep=` line may come before."""
    for skipped, line in enumerate(islice(io.StringIO(text), _MOST_TITLE_ROWS)):
        for delimiter in ",;\t|":
            titles = {_title(cell)[0] for cell in line.split(delimiter)}
            if "name" in titles and len(titles.intersection(columns)) > 1:
                records = _records(text.split("\n", skipped)[-1], delimiter, skipped, path)
                return delimiter, next(records)[1], records
    raise InvalidInput(f"{path} has no header; start it with the line {','.join(_SHARED)}")


def _records(text: str, delimiter: str, skipped: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), skipped + 1
    try:
        for cells in reader:
            # A quote that is never closed swallows all the rows after it.
            if any("\n" in cell and cell.count(delimiter) > 3 for cell in cells):
                raise csv.Error("a quote is not closed")
            yield line, [_tidy(cell) for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"{path}, line {line}: {error}; check its quotes") from None


def _tidy(cell: str) -> str:
    text = " ".join(cell.replace("\u200b", "").replace("\0", "").split())
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text  # Excel's way to keep text


def _title(cell: str) -> tuple[str, str]:
    """A column's name, and the unit that a title such as `Memory (GiB)` gives its bare numbers."""
    name = "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", cell).lower()))
    if (match := _UNIT_IN_HEADER.fullmatch(name)) and match[1] in ("memory", "gpu_memory", *_TIMES):
        return match[1], match[2]
    return name, ""


def _check_header(
    header: list[str], columns: Sequence[str], unused: Sequence[str], path: Path
) -> Iterator[str]:
    names = [_title(cell)[0] for cell in header]
    absent = [column for column in columns if column not in names]
    for cell, name in zip(header, names, strict=True):
        if name in columns and names.count(name) > 1:
            raise InvalidInput(f"{path}: has two columns named {name}; remove one")
        if name in unused:
            yield f"left out the column {name}, which only a replay on a cluster file uses"
        elif name not in columns and cell:
            if close := difflib.get_close_matches(name[:100], absent, n=1, cutoff=0.8):
                raise InvalidInput(f"{path}: has an unknown column {cell[:40]!r}; did you mean {close[0]}?")
            yield f"left out the unknown column {cell[:40]!r}"


def _number(text: str, column: str, unit: str, delimiter: str) -> str:
    """Undo a locale's decimal commas and separators of thousands."""
    text = re.sub(r"(?<=[0-9])[ '\u2019](?=[0-9]{3}(?![0-9]))", "", normalize("NFKC", text).removeprefix("'"))
    if match := re.fullmatch(r"([0-9.]*,[0-9.,]*)([^,|]*)", text):
        digits, rest = match.groups()
        thousands = re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?", digits)
        if not thousands or (delimiter == ";" and digits.count(",") == 1 and "." not in digits):
            # Nobody counts thousandths of a MiB, so there the comma may separate thousands after all.
            if thousands and (rest.strip() or unit).lower().startswith("m") and "memory" in column:
                raise InvalidInput(f"{column}: {text!r} can be read in two ways; write it without the comma")
            text = digits.replace(".", "").replace(",", ".") + rest
        elif column == "cpus" and digits.count(",") == 1 and "." not in digits:
            raise InvalidInput(
                f"{column}: {text!r} can be read in two ways; write it with a point or as a whole"
            )
        else:
            text = digits.replace(",", "") + rest
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,18})?[eE][-+]?[0-9]{1,2}", text):
        text = f"{float(text):.6f}".rstrip("0").rstrip(".")
    if column == "gpus":
        text = re.sub(r"\.0+$", "", text)
    return text + unit if re.fullmatch(r"[0-9.]+", text) else text
