"""Checks a `node_config` against the description that a cloud's client library has of its API."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rayfleet.specs.cluster import Problems
from rayfleet.specs.fields import FieldPath

_FIXES = {
    dict: "a mapping of fields to values",
    list: "a list; put it in [ ]",
    str: "text; put it in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}


@dataclass(frozen=True)
class Shape:
    """One level of a request. Enumerations are not checked, as the clouds keep adding to them."""

    types: Sequence[type] = ()  # the first is the usual one; none means anything
    fields: Mapping[str, Any] = field(default_factory=dict)
    each: Any = None  # describes a list's items, or the values of a mapping whose keys are free


def misfits(value: object, described: Any, shape_of: Callable[[Any], Shape], at: FieldPath) -> Problems:
    shape = shape_of(described)
    if shape.types and type(value) not in shape.types:
        shown = "empty" if value is None else ascii(value)[:60]
        yield at, f"is {shown}, but should be {_FIXES[shape.types[0]]}"
    elif isinstance(value, list) and shape.each is not None:
        for index, item in enumerate(value):
            yield from misfits(item, shape.each, shape_of, (*at, index))
    elif isinstance(value, dict) and shape.types:
        for key, item in value.items():
            inner = shape.fields.get(key, shape.each)
            if inner is not None:
                yield from misfits(item, inner, shape_of, (*at, key))
            elif shape.fields:
                yield (*at, key), f"is not a field of the cloud's API; {_closest(str(key), shape.fields)}"


def _closest(key: str, fields: Mapping[str, Any]) -> str:
    names = {name.lower(): name for name in fields}
    close = difflib.get_close_matches(key[:100].lower().replace("_", ""), names, n=1)
    return f"did you mean {names[close[0]]!r}?" if close else "remove it"
