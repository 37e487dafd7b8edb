"""Turns a record into the fields that are stored, and back."""

from collections.abc import Collection, Set
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

_Record = TypeVar("_Record")


def fields_of(record: Any, but: Collection[str] = ()) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__slots__ if name not in but}


def checked(kind: type[_Record], stored: Any, for_display: Set[str]) -> _Record:
    """Build a record whose every field has the type that the scheduler relies on.

    A bad value in a field that is only `for_display` is dropped.
    """
    adapter: TypeAdapter[_Record] = _adapter_of(kind)  # type: ignore[arg-type]
    try:
        return adapter.validate_python(stored)
    except ValidationError as error:
        bad_fields = {detail["loc"][0] if detail["loc"] else None for detail in error.errors()}
        if not bad_fields <= for_display:
            raise
    rest = {name: value for name, value in stored.items() if name not in bad_fields}
    return adapter.validate_python(rest)


@cache
def _adapter_of(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
