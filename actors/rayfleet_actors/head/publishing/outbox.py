"""A reader's place in the store's events, and the account of how its deliveries are going."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from rayfleet.errors import StoreError
from rayfleet.protocol.views import EventView
from rayfleet_actors.head.runtime import Runtime

_BATCH = 200
_GATHER_SECONDS = 0.05  # so that a burst of events costs a few writes of the cursor, not one each
_LONGEST_PAUSE = 15

logger = logging.getLogger(__name__)


class Outbox:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._name = runtime, name
        self._cursors = runtime.scheduler.store.shelf("cursors")
        self.delivered: int = self._cursors.get(name)

    @classmethod
    def open(cls, runtime: Runtime, names: Sequence[str]) -> dict[str, "Outbox"]:
        """A new reader begins at the present. One that is no longer configured holds no events back."""
        cursors = runtime.scheduler.store.shelf("cursors")
        known = dict(cursors.items())
        for name in known.keys() - names:
            cursors.delete(name)
        for name in names - known.keys():
            cursors.put(name, runtime.scheduler.last_event())
        return {name: cls(runtime, name) for name in names}

    async def pending(self, wait: float = 30) -> list[EventView]:
        if self._runtime.scheduler.last_event() <= self.delivered and await self._runtime.changed(None, wait):
            await asyncio.sleep(_GATHER_SECONDS)
        return self._runtime.scheduler.events(self.delivered, _BATCH)

    def advance(self, number: int) -> None:
        if number > self.delivered:
            self.delivered = number
            with suppress(StoreError):  # at worst they are delivered again
                self._cursors.put(self._name, number)


class Health:
    """Tells users, as an event, when a connection fails or recovers; and paces the retries."""

    def __init__(self, runtime: Runtime, subject: str) -> None:
        self._runtime, self._subject = runtime, subject
        self._failures = 0

    @property
    def down(self) -> bool:
        return self._failures > 0

    def succeeded(self) -> None:
        if self.down:
            self._announce("up", None)
        self._failures = 0

    async def failed(self, error: BaseException) -> None:
        if not self.down:
            logger.warning("%s is down: %r", self._subject, error)
            self._announce("down", f"{type(error).__name__}: {error}"[:500])
        self._failures += 1
        await asyncio.sleep(min(0.25 * 2 ** min(self._failures, 10), _LONGEST_PAUSE))

    def _announce(self, state: str, reason: str | None) -> None:
        with suppress(StoreError):
            self._runtime.scheduler.announce(
                "connection.state", self._subject, {"state": state, "reason": reason}
            )
