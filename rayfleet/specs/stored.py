"""Loads a model that was accepted once, by its shape alone.

Each model gets a twin with the same fields, types and defaults, and nothing else: no validator, limit or
pattern is carried over. So no rule for new input, however it is added, can refuse what is already stored.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial, reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, create_model
from pydantic.fields import FieldInfo

_Model = TypeVar("_Model", bound=BaseModel)
_TWIN_CONFIG = ConfigDict(extra="ignore", allow_inf_nan=False)


@dataclass(frozen=True)
class ReadBack:
    """Marks a type that is stored in another form, such as a size as `6GiB`. `convert` has no limits."""

    convert: Callable[[Any], object]


def load(model: type[_Model], data: object) -> _Model:
    """Build the model from stored data. Raises pydantic's ValidationError if the shape is wrong."""
    twin, nullable = _twin_of(model)
    if isinstance(data, Mapping):
        # A field that another release lets be null takes its default here.
        data = {name: value for name, value in data.items() if value is not None or name in nullable}
    # The state is passed as pickle passes it. `model_construct` would take longer than all the rest.
    loaded = model.__new__(model)
    loaded.__setstate__(twin.model_validate(data).__getstate__())
    return loaded


@cache
def _twin_of(model: type[BaseModel]) -> tuple[type[BaseModel], frozenset[str]]:
    """Make the model's twin, and name its fields that may be None."""
    fields = model.model_fields
    definitions: dict[str, Any] = {name: _twin_field(field) for name, field in fields.items()}
    twin = create_model(model.__name__, __config__=_TWIN_CONFIG, **definitions)
    nullable = frozenset(name for name, field in fields.items() if NoneType in get_args(field.annotation))
    return twin, nullable


def _twin_field(field: FieldInfo) -> tuple[Any, Any]:
    shape = _with_read_back(_shape_of(field.annotation), field.metadata)
    if field.default_factory:
        return shape, Field(default_factory=field.default_factory)
    if field.default in ([], {}):
        return shape, Field(default_factory=type(field.default))  # quicker than pydantic's deep copy
    return shape, Field(field.default)


def _shape_of(annotation: Any) -> Any:
    """Strip a type of its rules, at every depth."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _with_read_back(_shape_of(arguments[0]), arguments[1:])
    if origin is Literal:
        return _union(type(choice) for choice in arguments)
    if origin in (Union, UnionType):
        return _shape_of_union(arguments)
    if origin is not None:
        return origin[tuple(map(_shape_of, arguments))]
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return Annotated[Any, PlainValidator(partial(load, annotation))]
    return annotation


def _shape_of_union(members: tuple[Any, ...]) -> Any:
    """Strip each member, but keep the word in a type like `int | Literal["all"]`: no other has a meaning."""
    has_alternatives = len([member for member in members if member is not NoneType]) > 1
    return _union(
        member if has_alternatives and get_origin(member) is Literal else _shape_of(member)
        for member in members
    )


def _with_read_back(shape: Any, metadata: Iterable[object]) -> Any:
    for mark in metadata:
        if isinstance(mark, ReadBack):
            return Annotated[shape, BeforeValidator(mark.convert)]
    return shape


def _union(members: Iterable[Any]) -> Any:
    return reduce(operator.or_, members)
