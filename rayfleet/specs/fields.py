"""Field types and the base of every model that users write, with its error messages."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    PlainSerializer,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from rayfleet.errors import InvalidInput
from rayfleet.specs.spelling import field_name
from rayfleet.specs.stored import ReadBack, load
from rayfleet.specs.units import format_mib, parse_mib, parse_seconds, read_mib

FieldPath = tuple[str | int, ...]
_Item = TypeVar("_Item")
_MOST_PROBLEMS_SHOWN = 10


def _text(value: object) -> object:
    """Turn back into text what YAML read as a number or a boolean, such as `8080` and `true`."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str):
        if "\0" in value:
            raise InvalidInput("contains a NUL character; remove it")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidInput("is not valid Unicode; save it as UTF-8") from None
    return value


def lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def one_or_many(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _stored_seconds(value: object) -> object:
    return parse_seconds(value) if isinstance(value, str) else value


Mib = Annotated[
    int,
    BeforeValidator(parse_mib),
    PlainSerializer(format_mib, return_type=str),
    ReadBack(read_mib),
    WithJsonSchema({"type": "string", "examples": ["6GiB"]}),
]
Seconds = Annotated[
    float,
    BeforeValidator(parse_seconds),
    ReadBack(_stored_seconds),
    WithJsonSchema({"type": ["string", "number"], "examples": ["1m5s"]}),
]
Text = Annotated[str, BeforeValidator(_text)]
# A list's check ends at its first wrong item, as an error for each of thousands would hold up the head.
Many = Annotated[list[_Item], FailFast(), BeforeValidator(one_or_many)]
Texts = Many[Text]
AnyCase = BeforeValidator(lowered)


class InvalidFields(InvalidInput):
    """Some fields are wrong. Each problem keeps its place, so that a file's reader can add its line."""

    def __init__(self, problems: list[tuple[FieldPath, str]]) -> None:
        self.problems = problems
        super().__init__("\n".join(describe_problem(*problem) for problem in problems))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,)


def describe_problem(path: FieldPath, message: str) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    return f"{place}: {message}" if place else message


def suggestion(word: str, known: list[str]) -> str:
    """Word the end of a message about an unknown name."""
    close = difflib.get_close_matches(word[:100].lower().replace("-", "_"), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(sorted(known))}"


class Spec(BaseModel):
    """Unknown fields are refused, and a field left empty takes its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        known = cls.model_fields
        tidy = {}
        for key, value in data.items():
            name = key if key in known else field_name(key)
            if name in tidy:
                raise _bad_field(key, "given twice; keep one")
            if name not in known:
                raise _bad_field(key, f"unknown field; {suggestion(name, list(known))}")
            tidy[name] = value
        return {name: value for name, value in tidy.items() if value is not None}

    @classmethod
    def parse(cls, data: object, at: FieldPath = ()) -> Self:
        """Validate what a user wrote; `at` is where it stands in their file."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            details = error.errors(include_url=False)[:_MOST_PROBLEMS_SHOWN]
            raise InvalidFields([problem_of(detail, at) for detail in details]) from None

    @classmethod
    def from_store(cls, data: object) -> Self:
        """Load what `dump` gave, in this release or another, without the rules for new input.

        Unknown fields are ignored. Only data of the wrong shape raises InvalidInput.
        """
        try:
            return load(cls, data)
        except ValidationError as error:
            path, message = problem_of(error.errors(include_url=False)[0], ())
            problem = describe_problem(path, message)
            raise InvalidInput(f"The stored {cls.__name__} cannot be read ({problem}).") from None

    def dump(self) -> dict[str, Any]:
        """Give the fields that were set, as JSON data that `parse` and `from_store` read back."""
        return self.model_dump(mode="json", exclude_unset=True)


def _bad_field(key: object, problem: str) -> PydanticCustomError:
    return PydanticCustomError("field", "{problem}", {"problem": problem, "key": ascii(key)[:80]})


def problem_of(detail: ErrorDetails, at: FieldPath) -> tuple[FieldPath, str]:
    """Put one of pydantic's errors into our words, with its place."""
    path = (*at, *detail["loc"])
    kind = detail["type"]
    if kind == "field":
        return (*path, detail["ctx"]["key"].strip("'")), detail["msg"]
    if kind == "value_error":
        return path, str(detail["ctx"]["error"])
    if kind == "missing":
        return path, "is required; add it"
    if kind == "model_type":
        return path, f"should be a mapping of fields to values, not {type(detail['input']).__name__}"
    return path, f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!a:.60}"
