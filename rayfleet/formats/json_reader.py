"""Reads JSON with Python's own decoder, and notes the line of each value."""

import json
import json.decoder
import json.scanner
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rayfleet.formats.values import Parsed, Place, Reading, loosely

_VISIBLE = re.compile(r"\S")
_SURROGATE = re.compile("[\ud800-\udfff]")

_Scan = Callable[[str, int], tuple[Any, int]]  # from a text and an offset to a value and its end


class _Number(str):
    """A number as it was written."""


class _Members(list[tuple[str, "_Located"]]):
    """An object's keys and values, with any key that is repeated."""


class _Located(NamedTuple):
    value: Any
    line: int
    key_line: int


def read_json(text: str, reading: Reading) -> list[Parsed] | None:
    """Read the values in a text, each of which starts on a new line. None if it is not such JSON."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        values = _Decoder(reading).decode_all(text)
    except json.JSONDecodeError:
        return None
    documents = []
    for value in values:
        lines: dict[Place, int] = {}
        documents.append(Parsed(_build(value, (), lines, reading), lines))
    return documents


class _Decoder(json.JSONDecoder):
    """Gives each value as a _Located. Only the library's Python scanner lets us watch it at work."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(
            parse_int=_Number, parse_float=_Number, parse_constant=_Number, object_pairs_hook=_Members
        )
        self._reading = reading
        self._depth = 0
        self._offset = 0
        self._line = 1  # of that offset
        self.parse_object = self._scan_object
        self.parse_array = self._scan_array
        self.scan_once = partial(self._scan_located, json.scanner.py_make_scanner(self))  # type: ignore[attr-defined]

    def decode_all(self, text: str) -> list[_Located]:
        values: list[_Located] = []
        end = 0
        while following := _VISIBLE.search(text, end):
            if values and "\n" not in text[end : following.start()]:
                raise json.JSONDecodeError("Extra data", text, end)
            value, end = self.raw_decode(text, following.start())
            values.append(value)
        return values

    def _scan_object(self, start: tuple[str, int], strict: bool, scan: _Scan, *hooks: Any) -> Any:
        scan_member = partial(self._scan_located, scan, has_key=True)
        return json.decoder.JSONObject(start, strict, scan_member, *hooks)  # type: ignore[attr-defined]

    def _scan_array(self, start: tuple[str, int], scan: _Scan, *hooks: Any) -> Any:
        return json.decoder.JSONArray(start, partial(self._scan_located, scan), *hooks)  # type: ignore[attr-defined]

    def _scan_located(self, scan: _Scan, text: str, offset: int, has_key: bool = False) -> tuple[Any, int]:
        self._line += text.count("\n", self._offset, offset)
        self._offset = offset
        line = key_line = self._line
        if has_key:
            key_line -= text.count("\n", text.rindex('"', 0, offset), offset)
        self._reading.count(line, self._depth)
        self._depth += 1
        value, end = scan(text, offset)
        self._depth -= 1
        return _Located(value, line, key_line), end


def _build(located: _Located, place: Place, lines: dict[Place, int], reading: Reading) -> Any:
    """Turn a decoded value into plain data, and enter its lines."""
    value = located.value
    lines.setdefault(loosely(place), located.line)
    if isinstance(value, _Members):
        return _build_mapping(value, place, lines, reading)
    if isinstance(value, list):
        return [_build(item, (*place, index), lines, reading) for index, item in enumerate(value)]
    if isinstance(value, _Number):
        return reading.value_of(str(value), place)
    if isinstance(value, str):
        _check_characters(value, located.line, reading)
    return value


def _build_mapping(members: _Members, place: Place, lines: dict[Place, int], reading: Reading) -> Any:
    mapping = {}
    for key, member in members:
        _check_characters(key, member.key_line, reading)
        if key in mapping:
            raise reading.repeated_key(member.key_line, key)
        lines[loosely((*place, key))] = member.key_line
        mapping[key] = _build(member, (*place, key), lines, reading)
    return mapping


def _check_characters(text: str, line: int, reading: Reading) -> None:
    if _SURROGATE.search(text):
        raise reading.refusal(line, "has half of a surrogate pair in a \\u escape; write the whole character")
