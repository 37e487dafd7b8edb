"""Answers that take long to make, to encode or to send, during which the loop serves other callers."""

import asyncio
import json
from collections.abc import Iterator
from functools import partial

from fastapi import Response
from starlette.types import Receive, Scope, Send

from rayfleet.planning.steps import Steps, drained, gathered, pieces
from rayfleet_actors.waiting import in_turns

_ITEMS_AT_A_TIME = 10
_PARTS_AT_A_TIME = 200
_encode = partial(json.dumps, separators=(",", ":"))


async def reply_in_turns(steps: Steps[object]) -> Response:
    """Make a view, and answer with it as JSON. That empties the view's outermost lists."""
    view = await in_turns(steps)
    return _InParts(await in_turns(gathered(_encoded(view))))


def _encoded(view: object) -> Iterator[str]:
    """Encode a list, or the lists that a dict has, a few items at a time."""
    if isinstance(view, list):
        yield "["
        for number, piece in enumerate(pieces(drained(view), _ITEMS_AT_A_TIME)):
            yield ("," if number else "") + _encode(piece)[1:-1]
        yield "]"
    elif isinstance(view, dict):
        yield "{"
        for number, (name, value) in enumerate(view.items()):
            yield f"{',' if number else ''}{_encode(name)}:"
            yield from _encoded(value)
        yield "}"
    else:
        yield _encode(view)


class _InParts(Response):
    """Sends ASCII text without ever joining all of it."""

    def __init__(self, parts: list[str]) -> None:
        length = sum(map(len, parts))
        super().__init__(headers={"content-length": str(length)}, media_type="application/json")
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for piece in pieces(drained(self._parts), _PARTS_AT_A_TIME):
            body = "".join(piece).encode()
            await send({"type": "http.response.body", "body": body, "more_body": bool(self._parts)})
            await asyncio.sleep(0)
