"""Answers that take long to make or to encode, during which the loop serves other callers."""

import json
from functools import partial

from fastapi import Response

from rayfleet.planning.steps import Steps, gathered, pieces
from rayfleet_actors.waiting import in_turns

_ITEMS_AT_A_TIME = 10
_encode = partial(json.dumps, separators=(",", ":"))


async def reply_in_turns(steps: Steps[object]) -> Response:
    """Make a view, and answer with it as JSON."""
    view = await in_turns(steps)
    return Response(await in_turns(_encoded(view)), media_type="application/json")


def _encoded(view: object) -> Steps[str]:
    """Encode a list, or the lists that a dict has, a few items at a time."""
    if isinstance(view, list):
        parts = yield from gathered(_encode(piece)[1:-1] for piece in pieces(view, _ITEMS_AT_A_TIME))
        return f"[{','.join(parts)}]"
    if isinstance(view, dict):
        parts = []
        for name, value in view.items():
            encoded = yield from _encoded(value)
            parts.append(f"{_encode(name)}:{encoded}")
        return f"{{{','.join(parts)}}}"
    return _encode(view)
