"""Calls between processes that may run different releases.

A call is a method's name and its arguments by name, all as plain values. The receiver rebuilds them from
its own type annotations: it ignores a field that it does not know, and one that is absent takes its default.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter

from rayfleet import errors
from rayfleet_actors.protocol.messages import StaleSession
from rayfleet_actors.protocol.plain import Reply, plain, reply_with_error, reply_with_value

Send = Callable[[str, dict[str, Any]], Awaitable[Reply]]

_ERRORS = {
    kind.__name__: kind
    for kind in (
        StaleSession,
        errors.Conflict,
        errors.FleetError,
        errors.InvalidInput,
        errors.LimitExceeded,
        errors.NoRoom,
        errors.NotFound,
        errors.StoreError,
        errors.Unavailable,
    )
}


class _Method(NamedTuple):
    parameters: dict[str, TypeAdapter[Any]]
    result: TypeAdapter[Any]


@cache
def _method_of(interface: type, name: str) -> _Method | None:
    function = getattr(interface, name, None)
    if name.startswith("_") or not inspect.iscoroutinefunction(function):
        return None
    hints = get_type_hints(function, include_extras=True)
    adapters = {parameter: TypeAdapter(hint) for parameter, hint in hints.items()}
    result = adapters.pop("return")
    return _Method(adapters, result)


class Caller:
    """Offers the methods of a Protocol, and carries each out by `send`."""

    def __init__(self, interface: type, send: Send) -> None:
        self._interface = interface
        self._send = send

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        method = _method_of(self._interface, name)
        if method is None:
            raise AttributeError(f"{self._interface.__name__} has no call {name!r}")

        async def call(*positional: object, **keywords: object) -> Any:
            arguments = dict(zip(method.parameters, positional, strict=False)) | keywords
            reply = await self._send(name, plain(arguments))
            if "errors" in reply:
                kind = next(_ERRORS[known] for known in reply["errors"] if known in _ERRORS)
                raise kind(reply["message"])
            return method.result.validate_python(reply["value"])

        return call


async def answer(interface: type, target: object, name: str, arguments: Mapping[str, Any]) -> Reply:
    """Carry out a Caller's call on `target`. Only the methods of `interface` can be called."""
    method = _method_of(interface, name)
    if method is None:
        refusal = f"This release of rayfleet has no call {name!r}. Run `rayfleet up` to upgrade every node."
        return reply_with_error(errors.Conflict(refusal))
    known = {
        parameter: adapter.validate_python(arguments[parameter])
        for parameter, adapter in method.parameters.items()
        if parameter in arguments
    }
    try:
        return reply_with_value(await getattr(target, name)(**known))
    except errors.FleetError as error:
        return reply_with_error(error)
