"""Replies with many actions' views, which take turns with other callers and have a limited size."""

import asyncio
import json
import time
from collections.abc import Iterable

from fastapi import Response

from rayfleet.errors import LimitExceeded
from rayfleet.protocol.views import ActionView
from rayfleet.specs.units import MIB

MOST_REPLY_BYTES = 64 * MIB
MOST_REPEATED_BYTES = MIB
_TURN_SECONDS = 0.0005


class Turns:
    """Lets others have the loop during a long piece of work."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    async def give_way(self) -> None:
        if time.monotonic() - self._began > _TURN_SECONDS:
            await asyncio.sleep(0)
            self._began = time.monotonic()


class Listing:
    """Keeps each action's latest view, once and as JSON."""

    def __init__(self) -> None:
        self.texts: dict[str, bytes] = {}  # by id
        self._size = 0

    def add(self, view: ActionView) -> None:
        text = json.dumps(view, separators=(",", ":")).encode()
        self._size += len(text) - len(self.texts.get(view["id"], b""))
        if self._size > MOST_REPLY_BYTES:
            raise LimitExceeded(
                f"These actions come to over {MOST_REPLY_BYTES // MIB} MiB; ask for fewer at a time."
            )
        self.texts[view["id"]] = text

    def reply(self, ids: Iterable[str]) -> Response:
        texts = [self.texts[id] for id in ids]
        if sum(map(len, texts)) - self._size > MOST_REPEATED_BYTES:
            raise LimitExceeded("ids: the same actions are named too often; name each one once.")
        return Response(b"[%b]" % b",".join(texts), media_type="application/json")
