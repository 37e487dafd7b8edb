"""Nodes and actions as CSV, the way spreadsheets save it."""

import csv
import difflib
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from rayfleet.errors import InvalidInput
from rayfleet.formats.cells import Numbers, tidy
from rayfleet.formats.text import decode_document
from rayfleet.protocol.catalog import CardOffer
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.action_types import MOST_GPUS
from rayfleet.specs.units import parse_mib, parse_seconds

MOST_BYTES = 64 * 2**20
_MOST_TITLE_ROWS = 30
_SHARED = ("name", "cpus", "memory", "gpus", "gpu_memory", "gpu_model")
_TIMES = ("submit_at", "duration")
_BUSY = "gpu_utilization"
_ACTION_COLUMNS = (*_SHARED, *_TIMES, _BUSY, "split", "node", "spot", "project", "priority", "preemptible")
_NUMERIC = {"cpus", "memory", "gpus", "gpu_memory", "priority", _BUSY, *_TIMES}
_NOTHING = {"-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "none", "null", "\\n"}
_ZERO = re.compile(r"0+(\.0*)?\s*[a-z]*", re.IGNORECASE)
_ISO_DATE = "a date in ISO form, such as 2026-03-01 14:30:00"
_SERIALS = range(36_526, 73_051)  # a spreadsheet's numbers for the days of the years 2000 to 2099
_DATE_IN_DIGITS = re.compile(r"20[0-9]{2}(0[1-9]|1[0-2])[0-3][0-9]")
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
    gpu_utilization: int | None = None  # percent


@dataclass(frozen=True)
class Table(Generic[T]):
    rows: list[T]
    notes: list[str]  # on what was left out


def read_nodes(path: Path) -> Table[NodeRow]:
    return _read(path, _SHARED, _node)


def read_actions(path: Path, *, timed: bool = False) -> Table[ActionRow]:
    """Read a table of actions. With `timed`, each row needs a `submit_at` and a `duration`."""
    reader = _ActionReader(timed)
    table = _read(path, _ACTION_COLUMNS, reader.action, unused=() if timed else _TIMES)
    _refuse_dates_as_numbers(reader.times, path)
    return table


class _ActionReader:
    """Reads the rows of one table of actions."""

    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self._specs: dict[tuple[tuple[str, str], ...], ActionSpec] = {}  # a long trace repeats a few
        self._has_dates: bool | None = None  # the first row decides
        self.times: list[str] = []  # each `submit_at` so far

    def action(self, row: _Row) -> ActionRow:
        spec = self._spec(row)
        if spec.gpu_memory == "auto":
            raise InvalidInput("gpu_memory: auto needs measured runs; give a size")
        busy = _cell(row, _BUSY, _percent) if _BUSY in row else None
        if not self._timed:
            return ActionRow(row["name"], spec, None, None, busy)
        return ActionRow(row["name"], spec, self._submit_at(row), _cell(row, "duration", parse_seconds), busy)

    def _spec(self, row: _Row) -> ActionSpec:
        fields = {name: text for name, text in row.items() if name not in ("name", _BUSY, *_TIMES)}
        if _ZERO.fullmatch(fields.get("gpu_memory", "")) and _ZERO.fullmatch(fields.get("gpus", "0")):
            del fields["gpu_memory"]
        if _ZERO.fullmatch(fields.get("memory", "")):
            del fields["memory"]
        key = tuple(fields.items())
        if key not in self._specs:
            self._specs[key] = ActionSpec.parse(fields)
        return self._specs[key]

    def _submit_at(self, row: _Row) -> float:
        is_date = bool(re.match(r"[0-9]{4}-", row.get("submit_at", "")))
        moment = _cell(row, "submit_at", _date if is_date else _time_from_the_start)
        self.times.append(row["submit_at"])
        if self._has_dates is None:
            self._has_dates = is_date
        if is_date != self._has_dates:
            raise InvalidInput("submit_at: mixes dates with times from the start; keep to one of them")
        return moment


def _node(row: _Row) -> NodeRow:
    spec = ActionSpec.parse({name: row[name] for name in ("cpus", "gpus", "gpu_model") if name in row})
    if spec.cpus is None:
        raise InvalidInput("cpus: is missing; fill it in")
    cards = _cards(row, spec)
    return NodeRow(row["name"], spec.cpus, _cell(row, "memory", parse_mib), cards)


def _cards(row: _Row, spec: ActionSpec) -> tuple[CardOffer, ...]:
    """Read a node's cards. Those that differ are listed one by one, as in `8GiB|16GiB`."""
    has_cards = spec.gpus or not _ZERO.fullmatch(row.get("gpu_memory", "0"))
    sizes = _cell(row, "gpu_memory", _sizes) if has_cards else []
    count = len(sizes) if spec.gpus is None else spec.gpus
    if count == "all" or count > MOST_GPUS:
        raise InvalidInput(f"gpus: give the number of the node's cards, up to {MOST_GPUS}")
    sizes = _one_each(sizes, count, "gpu_memory")
    models = _one_each(spec.gpu_model or [""], count, "gpu_model")
    return tuple(map(CardOffer, models, sizes))


def _sizes(text: str) -> list[int]:
    return [parse_mib(size) for size in text.split("|")]


def _one_each(values: list[T], cards: int, column: str) -> list[T]:
    if len(values) == 1:
        return values * cards
    if len(values) != cards:
        raise InvalidInput(f"{column}: has {len(values)} values for {cards} cards; give one, or one each")
    return values


def _cell(row: _Row, column: str, parse: Callable[[str], T]) -> T:
    if column not in row:
        raise InvalidInput(f"{column}: is missing; fill it in")
    try:
        return parse(row[column])
    except InvalidInput as error:
        raise InvalidInput(f"{column}: {error}") from None


def _percent(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]*)?) ?(%?)", text)
    if not match or float(match[1]) > 100:
        raise InvalidInput(f"{text[:40]!r} is not a percentage from 0 to 100, such as 85")
    if 0 < float(match[1]) < 1 and not match[2]:
        raise InvalidInput(f"{text} is ambiguous; write {100 * float(text):g}% or {text}%")
    return round(float(match[1]))


def _time_from_the_start(text: str) -> float:
    try:
        return parse_seconds(text)
    except InvalidInput:
        raise InvalidInput(
            f"{text[:40]!r} is neither a time from the start, such as 90s or 1:30:00, nor {_ISO_DATE}"
        ) from None


def _refuse_dates_as_numbers(times: list[str], path: Path) -> None:
    """Refuse a column of which every number is more likely a date than seconds."""
    if not times or not all(re.fullmatch(r"[0-9.]+", text) for text in times):
        return
    are_serials = all(int(float(text)) in _SERIALS for text in times)
    if are_serials or all(_DATE_IN_DIGITS.fullmatch(text) for text in times):
        raise InvalidInput(
            f"{path}: submit_at: {times[0]} is ambiguous: it may be seconds, or a spreadsheet's date serial. "
            f"Write each as {_ISO_DATE}, or for seconds name the column `submit_at (s)`"
        )


def _date(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(f"{text[:40]!r} is not {_ISO_DATE}") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _read(
    path: Path, columns: Sequence[str], parse: Callable[[_Row], T], unused: Sequence[str] = ()
) -> Table[T]:
    text = _text(path)
    delimiter, header, records = _from_header(text, path, columns)
    titles = [_title(cell) for cell in header]
    numbers = Numbers(delimiter, partial(_numeric_cells, text, path, columns))
    used = [column for column in columns if column not in unused]
    notes = [f"{path}: {note}" for note in _check_header(header, columns, unused, path)]
    rows = []
    line_by_name: dict[str, int] = {}
    for line, cells in records:
        if _is_filler(cells, header):
            continue
        try:
            row = _row(cells, titles, used, numbers)
            name = _cell(row, "name", str)
            if name.lower().rstrip(":") in ("total", "grand total"):
                notes.append(f"{path}, line {line}: left out the row of totals")
                continue
            first_line = line_by_name.setdefault(name, line)
            if first_line != line:
                raise InvalidInput(f"name: {name[:40]!r} is also on line {first_line}; give each its own")
            rows.append(parse(row))
        except InvalidInput as error:
            raise InvalidInput(f"{path}, line {line}: {error}") from None
    return Table(rows, notes)


def _numeric_cells(text: str, path: Path, columns: Sequence[str]) -> Iterator[str]:
    _, header, records = _from_header(text, path, columns)
    names = [_title(cell)[0] for cell in header]
    for _, cells in records:
        yield from (cell for name, cell in zip(names, cells, strict=False) if name in _NUMERIC)


def _is_filler(cells: list[str], header: list[str]) -> bool:
    """Say whether a row is empty, repeats the header, or is a comment or a Markdown fence."""
    if not any(cells) or cells == header:
        return True
    return cells[0].startswith(("#", "```")) and not any(cells[1:])


def _row(cells: list[str], titles: list[tuple[str, str]], columns: Sequence[str], numbers: Numbers) -> _Row:
    """Give the cells that have a value, by the name of their column."""
    if any(cells[len(titles) :]):
        fix = f"put quotes around one with {numbers.delimiter!r} in it"
        raise InvalidInput(f"has more cells than the header; {fix}")
    row = {}
    for (name, unit), text in zip(titles, cells, strict=False):
        if name not in columns or not text:
            continue
        if text.lower() in _NOTHING and name not in ("name", "project"):
            continue
        row[name] = numbers.plain(text, name, unit) if name in _NUMERIC else text
    return row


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
    """Find the delimiter, the header and the rows after it. Titles or Excel's `sep=` may come before."""
    for skipped, line in enumerate(islice(io.StringIO(text), _MOST_TITLE_ROWS)):
        for delimiter in ",;\t|":
            titles = {_title(cell)[0] for cell in line.split(delimiter)}
            if "name" in titles and len(titles.intersection(columns)) > 1:
                records = _records(text.split("\n", skipped)[-1], delimiter, skipped, path)
                return delimiter, next(records)[1], records
    raise InvalidInput(f"{path} has no header; start it with the line {','.join(_SHARED)}")


def _records(text: str, delimiter: str, skipped: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = skipped + 1
    try:
        for cells in reader:
            # A quote that is never closed swallows all the rows after it.
            if any("\n" in cell and cell.count(delimiter) > 3 for cell in cells):
                raise csv.Error("a quote is not closed")
            yield line, [tidy(cell) for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"{path}, line {line}: {error}; check its quotes") from None


def _title(cell: str) -> tuple[str, str]:
    """Read a column's name, and the unit that a title such as `Memory (GiB)` gives its bare numbers."""
    without_camel_case = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", cell).lower()
    name = "_".join(re.findall(r"[a-z0-9]+", without_camel_case))
    match = _UNIT_IN_HEADER.fullmatch(name)
    if match and match[1] in ("memory", "gpu_memory", *_TIMES):
        return match[1], match[2]
    return name, ""


def _check_header(
    header: list[str], columns: Sequence[str], unused: Sequence[str], path: Path
) -> Iterator[str]:
    """Refuse a repeated or misspelt column, and yield a note for each one that is left out."""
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
