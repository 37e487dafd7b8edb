"""Reads YAML from the parser's events, and notes the line of each value."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from rayfleet.errors import InvalidInput
from rayfleet.formats.values import Parsed, Place, Reading, loosely

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INDENT = re.compile(r"^[ \t\xa0]+(?=[^\s#])", re.MULTILINE)
_TAG_PREFIX = "tag:yaml.org,2002:"
_TAGS = ("", "str", "int", "float", "bool", "null", "map", "seq")


def read_yaml(text: str, reading: Reading) -> list[Parsed]:
    text = with_plain_indents(text)
    try:
        return list(_Builder(text, reading).documents())
    except yaml.MarkedYAMLError as error:
        raise _explained(error, text, reading) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise reading.refusal(line, "has a control character; remove it") from None


def with_plain_indents(text: str) -> str:
    """Indent with spaces where a web page left no-break spaces, or where every line is indented by tabs."""
    only_tabs = not any(indent.startswith(" ") for indent in _INDENT.findall(text))
    plain = str.maketrans({"\xa0": " ", "\t": "  " if only_tabs else "\t"})
    text = re.sub(r"(?m)^\t[ \t]*(?=#|$)", "", text)  # before a comment, or on an empty line
    text = re.sub(r"(?m)^([ \t\xa0-]*+[\w.-]++:)\xa0", r"\1 ", text)  # after a key's colon
    return _INDENT.sub(lambda indent: indent[0].translate(plain), text)


def _explained(error: yaml.MarkedYAMLError, text: str, reading: Reading) -> InvalidInput:
    context = error.context or ""
    is_unclosed = "quoted" in context or "simple key" in context
    mark = error.context_mark if is_unclosed else error.problem_mark
    lines = text.rstrip("\n").split("\n")
    number = min(mark.line + 1 if mark else 1, len(lines))
    if re.match(r" *\t", lines[number - 1]):
        fix = "indent with spaces, not tabs"
    elif "mapping values" in (error.problem or ""):
        fix = "check the indentation, and put quotes around a value with ': ' in it"
    else:
        fix = "check the indentation, quotes and brackets there"
    return reading.refusal(number, f"is not valid YAML or JSON ({error.problem}); {fix}")


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Builder:
    """Builds values event by event, so that a limit is met before its cost is paid."""

    def __init__(self, text: str, reading: Reading) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _Parser)
        self._reading = reading
        self._anchors: dict[str, Any] = {}
        self._lines: dict[Place, int] = {}

    def documents(self) -> Iterator[Parsed]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._lines = {}
                yield Parsed(self._value(event, ()), self._lines)

    def _value(self, event: Any, place: Place) -> Any:
        line = _line_of(event)
        self._lines.setdefault(loosely(place), line)
        if isinstance(event, yaml.AliasEvent):
            return self._copy(self._anchored(event), line, len(place))
        self._reading.count(line, len(place))
        value = self._new_value(event, place)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _new_value(self, event: Any, place: Place) -> Any:
        tag = (event.tag or "").removeprefix(_TAG_PREFIX)
        if tag not in _TAGS:
            raise self._refusal(event, f"the tag {tag[:40]!r} is not supported; for text, quote it")
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(item, (*place, index)) for index, item in enumerate(self._children())]
        if isinstance(event, yaml.MappingStartEvent):
            return self._mapping(place)
        is_text = tag == "str" or (event.style and not tag)
        return event.value if is_text else self._reading.value_of(event.value, place)

    def _children(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield event

    def _mapping(self, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key in self._children():
            if not isinstance(key, yaml.ScalarEvent):
                raise self._refusal(key, "a field's name must be text; quote a value that starts with {")
            if key.value in own:
                raise self._reading.repeated_key(_line_of(key), key.value)
            self._lines[loosely((*place, key.value))] = _line_of(key)
            value = self._value(next(self._events), (*place, key.value))
            if key.value == "<<" and not key.style:
                merged = self._merged(key, value) | merged
            else:
                own[key.value] = value
        return merged | own

    def _merged(self, key: Any, bases: Any) -> dict[str, Any]:
        """Merge the mappings that `<<` names. An earlier one wins."""
        merged: dict[str, Any] = {}
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise self._refusal(key, "<< merges mappings; give it an alias such as *defaults")
            merged = base | merged
        return merged

    def _anchored(self, alias: Any) -> Any:
        if alias.anchor not in self._anchors:
            raise self._refusal(alias, f"*{alias.anchor:.40} names no earlier anchor; for text, quote it")
        return self._anchors[alias.anchor]

    def _copy(self, value: Any, line: int, depth: int) -> Any:
        """Copy what an alias stands for, and count it against the limits."""
        if isinstance(value, dict):
            self._reading.count(line, depth, sum(map(len, value)))
            return {key: self._copy(item, line, depth + 1) for key, item in value.items()}
        self._reading.count(line, depth, len(value) if isinstance(value, str) else 0)
        if isinstance(value, list):
            return [self._copy(item, line, depth + 1) for item in value]
        return value

    def _refusal(self, event: Any, problem: str) -> InvalidInput:
        return self._reading.refusal(_line_of(event), problem)
