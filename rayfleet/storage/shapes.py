"""Checks the whole shape of a stored record as it is read, so that nothing in it can raise later."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

_Shape = TypeVar("_Shape")


def checked(shape: type[_Shape], data: object) -> _Shape:
    """Make a dataclass or a TypedDict of the data. Raises ValueError, which names the first wrong field."""
    try:
        valid: _Shape = _adapter(shape).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]  # the whole message would quote the record
        field = ".".join(map(str, first["loc"]))
        raise ValueError(f"{field}: {first['msg']}") from None
    return valid


@cache
def _adapter(shape: type) -> TypeAdapter[Any]:
    return TypeAdapter(shape)
