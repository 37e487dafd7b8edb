"""Reads a request's body within the API's limits."""

from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from rayfleet.errors import InvalidInput, LimitExceeded
from rayfleet.protocol.wire import MOST_BODY_BYTES, MOST_NESTING
from rayfleet.specs.units import MIB

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


async def limited_body(request: Request, most_bytes: int) -> AsyncIterator[bytes]:
    """Yield the body's parts, up to a limit. A declared length over it is refused before any is read."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > most_bytes:
        raise _too_large(most_bytes)
    size = 0
    async for part in request.stream():
        size += len(part)
        if size > most_bytes:
            raise _too_large(most_bytes)
        yield part


async def with_checked_json(request: Request) -> Request:
    """Read the body and check that it is JSON within the limits. The request returned gives it again."""
    body = b"".join([part async for part in limited_body(request, MOST_BODY_BYTES)])
    body = body.removeprefix(_BYTE_ORDER_MARK)
    scope: Scope = request.scope
    if body:
        _check_json(body)
        # Whatever was declared: `curl -d` calls everything a form.
        headers = dict(scope["headers"]) | {b"content-type": b"application/json"}
        scope["headers"] = list(headers.items())
    return Request(scope, _replaying(body, request.receive))


def _too_large(most_bytes: int) -> LimitExceeded:
    return LimitExceeded(f"The request is over {most_bytes // MIB} MiB; send less at a time.")


def _too_deep() -> LimitExceeded:
    return LimitExceeded(f"The JSON is nested over {MOST_NESTING} levels deep; flatten it.")


def _check_json(body: bytes) -> None:
    try:
        level: list[Any] = [from_json(body, allow_inf_nan=False)]
    except ValueError as error:
        if "recursion limit" in str(error):  # the parser has one type of error for everything
            raise _too_deep() from None
        raise InvalidInput(f"The body is not valid JSON in UTF-8: {error}") from None
    for _ in range(MOST_NESTING + 1):
        nests = [value for value in level if isinstance(value, dict | list)]
        if not nests:
            return
        level = []
        for nest in nests:
            level.extend(nest.values() if isinstance(nest, dict) else nest)
    raise _too_deep()


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
