"""Reads `.env` files."""

import io
import os
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import Binding, parse_stream
from dotenv.variables import Variable, parse_variables

from rayfleet.errors import InvalidInput
from rayfleet.formats.text import decode_document, read_bounded
from rayfleet.specs.variables import VARIABLE_NAME

MOST_BYTES = 256 * 1024


def read_env_file(file: Path, earlier: Mapping[str, str]) -> dict[str, str]:
    """Give the `earlier` variables, with the file's over them. No error shows a value: it may be secret."""
    text = decode_document(read_bounded(file, MOST_BYTES), str(file))
    variables = dict(earlier)
    size = 0
    for binding in parse_stream(io.StringIO(text)):
        try:
            entry = _entry(binding, variables)
            size += sum(map(len, entry.values()))
            if size > MOST_BYTES:
                raise InvalidInput(f"makes the variables larger than {MOST_BYTES // 1024} KiB; shorten them")
        except InvalidInput as error:
            raise InvalidInput(f"{file}, line {_line_of(binding)}: {error}") from None
        variables |= entry
    return variables


def _entry(binding: Binding, above: Mapping[str, str]) -> dict[str, str]:
    name, value, original, is_unreadable = binding
    if is_unreadable:
        raise InvalidInput("is not NAME=VALUE; check its quotes, and begin a comment with #")
    if name is None:
        return {}
    if not VARIABLE_NAME.fullmatch(name):
        raise InvalidInput("does not begin with a variable's name; use letters, digits and '_', and then =")
    if value is None:  # as in Docker, a name alone passes on its value here, if it has one
        return {name: os.environ[name]} if name in os.environ else {}
    is_literal = original.string.partition("=")[2].lstrip().startswith("'")
    return {name: value if is_literal else _filled_in(name, value, above)}


def _filled_in(name: str, value: str, above: Mapping[str, str]) -> str:
    """Replace each `${OTHER}` by its value above, or else on this machine. The node fills in its own name."""
    text = ""
    for atom in parse_variables(value):
        text += _value_of(atom, name, above) if isinstance(atom, Variable) else atom.resolve({})
        if len(text) > MOST_BYTES:
            break  # it will be refused
    return text


def _value_of(variable: Variable, within: str, above: Mapping[str, str]) -> str:
    name = variable.name
    if name == within and name not in above:
        return f"${{{name}:-{variable.default}}}" if variable.default else f"${{{name}}}"
    value = above.get(name, os.environ.get(name))
    if variable.default is not None:
        return value or variable.default
    if value is None:
        raise InvalidInput(
            f"${{{name[:60]}}} is set neither above nor on this machine; "
            "set it, or keep it as typed by putting the value in single quotes"
        )
    return value


def _line_of(binding: Binding) -> int:
    """The parser counts from the empty lines before a binding."""
    text, first_line = binding.original
    return first_line + text[: len(text) - len(text.lstrip())].count("\n")
