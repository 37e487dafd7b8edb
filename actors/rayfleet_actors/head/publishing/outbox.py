"""A reader's place in the store's events."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from rayfleet.errors import StoreError
from rayfleet.protocol.views import EventView
from rayfleet_actors.head.runtime import Runtime

DEAD_LETTERS = "kafka-dead-letters"
_BATCH = 200
_GATHER_SECONDS = 0.05  # so that a burst of events costs a few writes of the cursor, not one each


class Outbox:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime = runtime
        self._name = name
        self._cursors = runtime.scheduler.store.shelf("cursors")
        self.delivered = int(self._cursors.number(name) or 0)  # without a readable one, all is sent again

    @classmethod
    def open(cls, runtime: Runtime, names: Sequence[str]) -> dict[str, "Outbox"]:
        """Open these readers' outboxes. A new reader begins at the present.

        All other readers are forgotten, so that they do not keep old events from being pruned.
        """
        cursors = runtime.scheduler.store.shelf("cursors")
        known = set(cursors.keys())
        for name in known - set(names):
            cursors.delete(name)
        for name in set(names) - known:
            # Earlier releases delivered dead letters with the other events.
            shared = cursors.number("kafka") if name == DEAD_LETTERS else None
            cursors.put(name, runtime.scheduler.last_event() if shared is None else shared)
        return {name: cls(runtime, name) for name in names}

    async def pending(self, wait: float = 30) -> list[EventView]:
        """Give the next events to deliver. If there are none, wait this long for one."""
        caught_up = self._runtime.scheduler.last_event() <= self.delivered
        if caught_up and await self._runtime.changed(None, wait):
            await asyncio.sleep(_GATHER_SECONDS)
        return self._runtime.scheduler.events(self.delivered, _BATCH)

    def advance(self, number: int) -> None:
        if number > self.delivered:
            self.delivered = number
            with suppress(StoreError):  # at worst they are delivered again
                self._cursors.put(self._name, number)
