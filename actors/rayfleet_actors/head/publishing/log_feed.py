"""Publishes the logs of attempts to Kafka, in whole lines where it can."""

from contextlib import suppress
from typing import Any

from rayfleet.errors import NotFound, StoreError
from rayfleet.protocol.lines import whole_lines
from rayfleet.protocol.views import ENDED_STATES, EventView
from rayfleet_actors.head.publishing.feeds import message_about
from rayfleet_actors.head.publishing.outbox import Outbox
from rayfleet_actors.head.publishing.producer import Message, Producer
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.protocol.messages import AttemptKey

_ATTEMPTS_AT_A_TIME = 200
_PIECE_BYTES = 64 * 1024  # six times as much once escaped as JSON, which is still under a broker's 1 MiB
_LARGE_PIECE = _PIECE_BYTES // 8  # after one of this size, more is likely to be waiting


class LogFeed:
    """Follows each attempt from the event of its start, and stores how far it has come."""

    def __init__(self, runtime: Runtime, outbox: Outbox, producer: Producer) -> None:
        self._runtime = runtime
        self._outbox = outbox
        self._producer = producer
        self._shelf = runtime.scheduler.store.shelf("kafka")
        self._offsets = self._shelf.loaded(_load_offsets).get("logs", {})

    async def run(self) -> None:
        behind = False
        while True:
            pending = await self._outbox.pending(wait=0 if behind else 1)
            before = dict(self._offsets)
            self._follow_new_attempts(pending)
            behind = await self._deliver_pieces()
            if self._offsets != before:
                self._save()
            if pending:
                self._outbox.advance(pending[-1]["number"])

    def _follow_new_attempts(self, events: list[EventView]) -> None:
        for event in events:
            if event["type"] == "action.state" and event["data"]["state"] == "starting":
                self._offsets.setdefault(AttemptKey(event["subject"], event["data"]["attempt"]), 0)

    async def _deliver_pieces(self) -> bool:
        """Deliver the next piece of each log, and say whether more is likely to be waiting."""
        keys = list(self._offsets)
        behind = False
        for start in range(0, len(keys), _ATTEMPTS_AT_A_TIME):
            pieces = map(self._next_piece, keys[start : start + _ATTEMPTS_AT_A_TIME])
            messages = [piece for piece in pieces if piece]
            await self._producer.deliver(self._producer.settings.topics.logs, messages)
            if any(len(message.value["data"]["text"]) > _LARGE_PIECE for message in messages):
                behind = True
        return behind

    def _next_piece(self, key: AttemptKey) -> Message | None:
        ended = self._has_ended(key)
        start, data = self._runtime.scheduler.logs.read(key, self._offsets[key], _PIECE_BYTES)
        lines = whole_lines(data)
        half_line_can_wait = not ended and len(data) < _PIECE_BYTES
        if lines or half_line_can_wait:
            data = lines
        self._offsets[key] = start + len(data)
        if not data:
            if ended:
                del self._offsets[key]
            return None
        piece = {"attempt": key.number, "offset": start, "text": data.decode(errors="replace")}
        return message_about(self._runtime, "action.log", key.action, piece)

    def _has_ended(self, key: AttemptKey) -> bool:
        try:
            state, latest = self._runtime.scheduler.state(key.action)
        except NotFound:
            return True
        return latest > key.number or state in ENDED_STATES

    def _save(self) -> None:
        with suppress(StoreError):  # at worst they are delivered again
            self._shelf.put("logs", [[*key, offset] for key, offset in self._offsets.items()])


def _load_offsets(stored: list[Any]) -> dict[AttemptKey, int]:
    return {AttemptKey(str(action), int(number)): int(offset) for action, number, offset in stored}
