"""Carries an exception to the client, in several forms, as the exact one may not open there."""

import json
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .pickling import ResultPickler
from .wire import Part

_MOST_BYTES = 2**26  # of each form


def describe(error: BaseException) -> list[Part]:
    """Give JSON, and then pickles: of the exception, its `args`, each attribute, and each class of its own.

    One that could not be made is empty.
    """
    bases = [base for base in type(error).__mro__ if issubclass(base, BaseException)]
    attributes = {str(name): value for name, value in vars(error).items()}
    facts = {
        "module": str(type(error).__module__),
        "name": type(error).__qualname__,
        "message": _message_of(error),
        "traceback": "".join(traceback.format_exception(type(error), error, _users_frames(error))),
        "attributes": list(attributes),
    }
    values = [error, error.args, *attributes.values(), *bases]
    return [json.dumps(facts).encode(), *map(_pickled, values)]


def _users_frames(error: BaseException) -> Any:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return frames


def _message_of(error: BaseException) -> str:
    return _attempt(partial(str, error)) or ""


def _pickled(value: object) -> Part:
    parts = _attempt(partial(ResultPickler("inside").parts_of, value, _MOST_BYTES))
    return parts[0] if parts else b""


def _attempt(make: Callable[[], Any]) -> Any:
    with suppress(Exception):
        return make()
    return None
