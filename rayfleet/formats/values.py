"""What reading YAML and JSON have in common: the limits, the meaning of bare words, and places.

A bare word stays text unless its value would be written the same way again, so `no`, `1.10`, `007` and
`22:22` reach a command unchanged. The models turn text into a number or a boolean where they expect one.
"""

import re
from typing import Any, NamedTuple

import yaml

from rayfleet.errors import InvalidInput
from rayfleet.specs.spelling import field_name

MOST_DEPTH = 40
MOST_VALUES = 2_000_000  # with aliases expanded
_MOST_EXPANDED_CHARACTERS = 128 * 2**20

_CONSTANTS = {"true": True, "false": False} | dict.fromkeys(("", "~", "null", "Null", "NULL"))
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?[0-9]{1,17}\.[0-9]{1,17}")
_SHORT_WORD = re.compile(r"[\w.+-]{1,30}")

Place = tuple[str | int, ...]  # the keys and indexes that lead to a value


class Parsed(NamedTuple):
    data: Any
    lines: dict[Place, int]  # by the place, as `loosely` spells it


def loosely(place: Place) -> Place:
    """Spell a place as the models do, whatever case and dashes the file has."""
    return tuple(field_name(part) if isinstance(part, str) else part for part in place)


class Reading:
    """One file as it is being read. With `cluster`, it is a cluster file."""

    def __init__(self, source: str, cluster: bool) -> None:
        self.source = source
        self._cluster = cluster
        self._values = 0
        self._characters = 0

    def refusal(self, line: int, problem: str) -> InvalidInput:
        return InvalidInput(f"{self.source}, line {line}: {problem}")

    def repeated_key(self, line: int, key: str) -> InvalidInput:
        return self.refusal(line, f"{key[:40]!r} is given twice; keep one")

    def count(self, line: int, depth: int, copied_characters: int = 0) -> None:
        """Count one value before it is built, so that a limit is met before its cost is paid."""
        self._values += 1
        self._characters += copied_characters
        if depth > MOST_DEPTH:
            raise self.refusal(line, f"is nested more than {MOST_DEPTH} deep; flatten it")
        if self._values > MOST_VALUES or self._characters > _MOST_EXPANDED_CHARACTERS:
            limit = f"{MOST_VALUES:,} values or {_MOST_EXPANDED_CHARACTERS // 2**20} MiB"
            raise self.refusal(line, f"is over {limit} with its aliases expanded; split the file")

    def value_of(self, word: str, place: Place) -> Any:
        """Give the value of a word that stands without quotes."""
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if _INTEGER.fullmatch(word):
            return int(word)
        if _DECIMAL.fullmatch(word) and repr(float(word)) == word:
            return float(word)
        is_for_ray = self._cluster and place[:2] != ("provider", "fleet")
        return _as_ray_reads(word) if is_for_ray and _SHORT_WORD.fullmatch(word) else word


def _as_ray_reads(word: str) -> Any:
    try:
        value = yaml.safe_load(word)
    except (ValueError, yaml.YAMLError):
        return word
    return value if isinstance(value, int | float) else word
