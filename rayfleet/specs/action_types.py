"""The types of an action's fields, each with the forms in which people write it."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    FailFast,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    WithJsonSchema,
)

from rayfleet.errors import InvalidInput
from rayfleet.specs.fields import AnyCase, Text, one_or_many
from rayfleet.specs.programs import tidy_script
from rayfleet.specs.stored import ReadBack
from rayfleet.specs.units import format_mib, parse_mib, read_mib
from rayfleet.specs.variables import SET_BY_THE_FLEET, VARIABLE_NAME

MOST_GPUS = 1024

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_TEXT: TypeAdapter[str] = TypeAdapter(Text)


def check_id(text: str) -> str:
    """Check an id, which must be safe in paths, URLs and container names."""
    if not _ID.fullmatch(text):
        raise InvalidInput(
            f"{text[:40]!r} must be 1 to 100 letters, digits, '.', '_' or '-', "
            "starting with a letter or digit"
        )
    return text


def _check_label(text: str) -> str:
    # The two joiners are part of emoji and of Persian words.
    if not 0 < len(text) <= 200 or not re.sub("(?<=.)[\u200c\u200d]", "", text).isprintable():
        raise InvalidInput("must be one line of 1 to 200 printable characters")
    return text


def _check_variable(name: str) -> str:
    if not VARIABLE_NAME.fullmatch(name):
        raise InvalidInput(f"{name[:40]!r} is not a variable name; use letters, digits and '_'")
    if name in SET_BY_THE_FLEET:
        raise InvalidInput(f"{name} is set by the fleet; remove it")
    return name


def _command(value: object) -> str | list[str]:
    words = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(word, str | int | float) for word in words):
        raise InvalidInput("must be a string or a list of strings; in YAML, quote a command with ': ' in it")
    texts = [_TEXT.validate_python(word) for word in words]
    if not texts or not texts[0].strip():
        raise InvalidInput("is empty; say what to run")
    return texts if words is value else texts[0]


def _script(value: object) -> str:
    lines = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise InvalidInput("must be text or a list of lines; in YAML, write `script: |` and indent the lines")
    return tidy_script("\n".join(map(_TEXT.validate_python, lines)))


def _gpu_memory(value: object) -> int | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if (mib := parse_mib(value)) == 0:
        raise InvalidInput("must be above zero; leave it out for an action that needs no GPU")
    return mib


def _gpus(value: object) -> int | Literal["all"]:
    text = str(value).strip().lower().removesuffix(".0")
    if text == "all":
        return "all"
    if not re.fullmatch(r"[0-9]{1,4}", text) or int(text) > MOST_GPUS:
        raise InvalidInput(
            f"must be a number of cards up to {MOST_GPUS}, or 'all', not {text[:40]!r}; "
            "for part of a card use gpu_memory"
        )
    return int(text)


def _stored_gpu_memory(value: object) -> object:
    return value if value == "auto" else read_mib(value)


def _stored_gpus(value: object) -> object:
    # The first release's agents stored -1 for `gpus: all` with `gpu_memory: auto`.
    return "all" if value == -1 else value


def _models(value: object) -> object:
    if isinstance(value, str):
        return [model.strip() for model in re.split(r"[|,]", value) if model.strip()]
    return one_or_many(value)


def _pairs(value: object) -> object:
    """Accept a list of NAME=value too, as in a Compose file."""
    if isinstance(value, list) and all(isinstance(item, str) and "=" in item for item in value):
        return dict(item.split("=", 1) for item in value)
    return value


def _secrets(value: object) -> object:
    """Read a list of secrets: `NAME` gives one under its own name, and `VARIABLE=NAME` under another."""
    value = one_or_many(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return {item.partition("=")[0]: item.partition("=")[2] or item for item in value}
    return value


def _schema(*kinds: str, **more: Any) -> WithJsonSchema:
    return WithJsonSchema({"type": list(kinds), **more})


Id = Annotated[Text, AfterValidator(check_id)]
Label = Annotated[Text, AfterValidator(_check_label)]
Variable = Annotated[str, AfterValidator(_check_variable)]
Command = Annotated[str | list[str], PlainValidator(_command), _schema("string", "array")]
Script = Annotated[str, PlainValidator(_script), _schema("string", "array")]
GpuMemory = Annotated[
    int | Literal["auto"],
    PlainValidator(_gpu_memory),
    PlainSerializer(lambda value: value if value == "auto" else format_mib(value), return_type=str),
    ReadBack(_stored_gpu_memory),
    _schema("string", examples=["6GiB", "auto"]),
]
GpuIds = Annotated[Literal["uuid", "index"], AnyCase]
GpuLimit = Annotated[Literal["hard", "soft"], AnyCase]
Gpus = Annotated[
    int | Literal["all"], PlainValidator(_gpus), ReadBack(_stored_gpus), _schema("integer", "string")
]
GpuModels = Annotated[list[Label], FailFast(), BeforeValidator(_models), _schema("string", "array")]
Env = Annotated[dict[Variable, Text], BeforeValidator(_pairs), _schema("object", "array")]
Secrets = Annotated[dict[Variable, Id], BeforeValidator(_secrets), _schema("object", "array")]
Labels = Annotated[dict[Label, Text], BeforeValidator(_pairs), _schema("object", "array")]
