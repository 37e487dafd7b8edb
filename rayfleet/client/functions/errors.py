"""The errors of an executor, and the exceptions of its calls as the client raises them."""

import json
import linecache
import pickle
import re
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from typing import Any

from rayfleet.client.functions.remote.wire import Part
from rayfleet.errors import FleetError

_FRAME_WITHOUT_ITS_LINE = re.compile(r'^  File "(.+)", line (\d+), in .*\n(?!    )', re.MULTILINE)
_UNOPENED = object()


class BrokenPool(FleetError, BrokenExecutor):
    """An executor's workers cannot start or be reached, so none of its calls can run."""

    __module__ = "rayfleet"


class WorkerDied(FleetError):
    """The worker ended during this call. The executor goes on with another."""

    __module__ = "rayfleet"

    def __init__(
        self, message: str, action: str = "", reason_code: str | None = None, exit_code: int | None = None
    ) -> None:
        super().__init__(message)
        self.action = action  # the worker's id
        self.reason_code = reason_code
        self.exit_code = exit_code


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised in a worker."""


def rebuild(parts: Sequence[Part], worker: str) -> BaseException:
    """Make the exception that `remote.raised.describe` has described, as exactly as this process can."""
    facts = json.loads(bytes(parts[0]))
    exact, arguments, *rest = map(_opened, parts[1:])
    names = facts["attributes"]
    attributes = {name: value for name, value in zip(names, rest, strict=False) if value is not _UNOPENED}
    bases = rest[len(names) :]
    if _is_faithful(exact, bases[0], facts["message"]):
        error: BaseException = exact
    else:
        error = _assembled(facts, bases, arguments, attributes, exact)
    text = _FRAME_WITHOUT_ITS_LINE.sub(_with_its_line, facts["traceback"])
    with suppress(Exception):  # a frozen dataclass refuses it
        error.__cause__ = RemoteTraceback(f"in worker {worker}\n{text.rstrip()}")
    return error


def _opened(part: Part) -> Any:
    try:
        return pickle.loads(part)
    except Exception:
        return _UNOPENED


def _is_faithful(error: object, own_class: object, message: str) -> bool:
    with suppress(Exception):
        return type(error) is own_class and str(error) == message
    return False


def _assembled(
    facts: dict[str, Any], bases: list[Any], arguments: Any, attributes: dict[str, Any], exact: object
) -> BaseException:
    """Make it without calling its class, whose constructor may want other arguments than its `args`."""
    message = facts["message"]
    own_class = bases[0]
    for given in (arguments, (message,)):
        candidate = _bare(own_class, given, attributes)
        if candidate is not None and _is_faithful(candidate, own_class, message):
            return candidate
    if isinstance(exact, BaseException) and type(exact) is own_class:
        return exact  # its message differs from one process to the next, as an address in it does
    for base in bases:
        stand_in = _bare(_stand_in_class(facts, base), (message,), attributes)
        if stand_in is not None:
            return stand_in
    return Exception(message)


def _stand_in_class(facts: dict[str, Any], base: Any) -> Any:
    """Make a class of the same name and message, for one that cannot be imported or filled in here."""
    members = {"__module__": facts["module"], "__str__": lambda _: facts["message"]}
    with suppress(Exception):
        return type(facts["name"], (base,), members)
    return None


def _bare(error_class: Any, arguments: Any, attributes: dict[str, Any]) -> BaseException | None:
    with suppress(Exception):
        built_in = next(base for base in error_class.__mro__ if base.__module__ == "builtins")
        error: BaseException = built_in.__new__(error_class, *arguments)
        built_in.__init__(error, *arguments)
        vars(error).update(attributes)
        return error
    return None


def _with_its_line(frame: re.Match[str]) -> str:
    """Add the source of a frame that the worker had no file for, as for a notebook's cell."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {line}\n" if line else frame[0]
