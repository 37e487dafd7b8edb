"""Reads a request's body within the API's limits."""

import re
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from rayfleet.errors import InvalidInput, LimitExceeded
from rayfleet.protocol.wire import MOST_BATCH, MOST_NESTING
from rayfleet.specs.units import MIB

MOST_VALUES = 1_000_000  # each takes some 70 bytes once it is parsed, however few it took to write
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class _ParsedRequest(Request):
    """A request whose JSON has been read, so that FastAPI does not parse it again."""

    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._text = body
        self._value = _parsed(body) if body else None

    async def body(self) -> bytes:
        return self._text

    async def json(self) -> Any:
        return self._value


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


async def with_checked_json(request: Request, most_bytes: int) -> Request:
    """Read the body and check that it is JSON within the limits. The request returned gives it again."""
    body = b"".join([part async for part in limited_body(request, most_bytes)])
    # Whatever was declared: `curl -d` calls everything a form.
    headers = dict(request.scope["headers"]) | {b"content-type": b"application/json"}
    request.scope["headers"] = list(headers.items())
    return _ParsedRequest(request, body.removeprefix(_BYTE_ORDER_MARK))


def _too_large(most_bytes: int) -> LimitExceeded:
    return LimitExceeded(f"The request is over {most_bytes // MIB} MiB; send less at a time.")


def _too_deep() -> LimitExceeded:
    return LimitExceeded(f"The JSON is nested over {MOST_NESTING} levels deep; flatten it.")


def _parsed(body: bytes) -> Any:
    if _has_too_many_values(body):
        raise LimitExceeded(f"The JSON has over {MOST_VALUES:,} values; send less at a time.")
    try:
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):  # the parser has one type of error for everything
            raise _too_deep() from None
        raise InvalidInput(f"The body is not valid JSON in UTF-8: {error}") from None
    _check_lengths(value)
    _check_nesting(value)
    return value


def _check_lengths(whole: Any) -> None:
    """Refuse a long field now. Validating it would first make an error of each wrong item."""
    for name, field in whole.items() if isinstance(whole, dict) else ():
        if isinstance(field, dict | list) and len(field) > MOST_BATCH:
            raise LimitExceeded(f"{name[:40]} takes at most {MOST_BATCH} items; send several requests.")


def _check_nesting(whole: Any) -> None:
    level = [whole]
    for _ in range(MOST_NESTING + 1):
        nests = [value for value in level if isinstance(value, dict | list)]
        if not nests:
            return
        level = []
        for nest in nests:
            level.extend(nest.values() if isinstance(nest, dict) else nest)
    raise _too_deep()


def _has_too_many_values(body: bytes) -> bool:
    """Count them without parsing. Taking the strings out is slow, and is done only where it may matter."""
    if len(body) <= MOST_VALUES or _count_values(body) <= MOST_VALUES:
        return False
    keys_and_values = 2 * MOST_VALUES
    return _count_values(_STRING.sub(b"", body, count=keys_and_values)) > MOST_VALUES


def _count_values(text: bytes) -> int:
    """Count the marks that a value follows, and so an empty list or mapping twice."""
    return sum(map(text.count, (b",", b"[", b"{")))
