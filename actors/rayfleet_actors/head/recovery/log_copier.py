"""Keeps the logs here and in the bucket the same, one action at a time and in both directions.

The store says which attempts exist, and each step begins with a listing. So nothing is remembered that a
kill could lose. A running attempt's log is shipped seldom, as its agent still has it for a new head.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from rayfleet.errors import FleetError, StoreError, Unavailable
from rayfleet.protocol.views import ENDED_STATES, State
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.recovery import log_parts
from rayfleet_actors.head.recovery.copier import Pace
from rayfleet_actors.head.recovery.log_parts import LOGS_MISSING, LogPart
from rayfleet_actors.head.recovery.threads import Threads
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.head.store import copying

AT_ONCE = 6
_BACKLOG_A_ROUND = 32
_FLUSH_SECONDS = 120
_PAUSE_ON_A_FULL_DISK = 300

logger = logging.getLogger(__name__)


class _Change(NamedTuple):
    at: float
    attempt: int | None  # the one that was under way


class LogCopier:
    def __init__(
        self,
        scheduler: Scheduler,
        objects: Objects,
        copied: Callable[[], Awaitable[None]],
        threads: Threads,
        pace: Pace,
    ) -> None:
        self.problem: str | None = None
        self._scheduler = scheduler
        self._logs = scheduler.logs
        self._store = scheduler.store
        self._objects = objects
        self._copied = copied
        self._threads = threads
        self._pace = pace
        self._changed: dict[str, _Change] = {}
        self._backlog: dict[str, None] = {}  # what differed at the start, the latest first
        self._backlog_paused_until = float("-inf")
        self._compared = asyncio.Event()
        self._under_way: dict[str, asyncio.Event] = {}
        self._is_fetching = LOGS_MISSING in self._store.shelf(copying.SHELF)
        self._logs.on_change = self._note_change

    def _note_change(self, action: str) -> None:
        if action not in self._changed:
            self._changed[action] = _Change(time.monotonic(), self._attempt_under_way(action))

    def _state(self, action: str) -> tuple[State, int] | None:
        with suppress(FleetError):
            return self._scheduler.state(action)
        return None

    def _attempt_under_way(self, action: str) -> int | None:
        found = self._state(action)
        return found[1] if found and found[0] in ("starting", "running") else None

    async def run(self) -> None:
        while True:
            try:
                await self._round()
                self.problem = None
            except Exception as error:
                if self.problem is None:
                    is_expected = isinstance(error, FleetError | OSError)
                    logger.warning("Could not copy logs: %s", error, exc_info=not is_expected)
                self.problem = str(error)
            is_paused = time.monotonic() < self._backlog_paused_until
            if self.problem or is_paused or not self._backlog:
                await asyncio.sleep(self._pace.shipment)

    async def _round(self) -> None:
        if not self._compared.is_set():
            await self._copied()  # a head that has been replaced must write nothing
            self._backlog = dict.fromkeys(await self._threads.run(self._compare))
            self._compared.set()
        if self.problem:
            await self._copied()  # one request, rather than one for each log, finds an outage's end
        due = [action for action, change in self._changed.items() if self._is_due(action, change)]
        await self._match_all(due)
        await self._work_off_backlog()
        if self._is_fetching and not self._backlog:
            with suppress(StoreError):
                self._store.shelf(copying.SHELF).delete(LOGS_MISSING)
                self._is_fetching = False

    async def _work_off_backlog(self) -> None:
        if time.monotonic() < self._backlog_paused_until:
            return
        try:
            await self._match_all(list(islice(self._backlog, _BACKLOG_A_ROUND)))
        except StoreError as error:  # each try would download the same parts in vain
            logger.warning("The logs of %d actions wait in the bucket. %s", len(self._backlog), error)
            self._backlog_paused_until = time.monotonic() + _PAUSE_ON_A_FULL_DISK

    def _compare(self) -> list[str]:
        assert self._store.path
        return log_parts.actions_that_differ(
            self._objects, self._logs, copying.all_placings(self._store.path)
        )

    def _is_due(self, action: str, change: _Change) -> bool:
        has_ended = change.attempt is None or change.attempt != self._attempt_under_way(action)
        return has_ended or time.monotonic() - change.at >= self._pace.running_log

    async def flushed(self) -> None:
        """Return once the bucket and this head both have every log as it is now, or raise Unavailable."""
        try:
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self._copied()
                await self._compared.wait()
                await self._match_all([*self._changed, *self._under_way, *self._backlog])
        except TimeoutError:
            left = len(self._changed.keys() | self._backlog.keys())
            raise Unavailable(f"The logs of {left} actions are still being copied; try again.") from None
        except (FleetError, OSError) as error:
            raise Unavailable(f"The logs could not be copied. {error}") from error

    async def fetched(self, action: str) -> None:
        """Fetch an action's logs out of turn, if this head was restored and may lack them."""
        if not self._is_fetching or (self._compared.is_set() and action not in self._backlog):
            return
        try:
            async with asyncio.timeout(self._pace.barrier):
                await self._match(action)
        except (FleetError, OSError) as error:
            found = self._state(action)
            if found and found[0] in ENDED_STATES:  # a live one's agent has its log
                cause = str(error) or "The bucket is slow to answer."
                raise Unavailable(f"The log of {action} has yet to come from the bucket. {cause}") from error

    async def _match_all(self, actions: Iterable[str]) -> None:
        remaining = iter(dict.fromkeys(actions))

        async def work() -> None:
            for action in remaining:
                await self._match(action)

        for outcome in await asyncio.gather(*(work() for _ in range(AT_ONCE)), return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def _match(self, action: str) -> None:
        while action in self._under_way:
            await self._under_way[action].wait()
        self._under_way[action] = asyncio.Event()
        change = self._changed.pop(action, None)
        try:
            await self._exchange(action)
            self._backlog.pop(action, None)
        except BaseException:
            if change:
                self._changed[action] = change
            raise
        finally:
            self._under_way.pop(action).set()

    async def _exchange(self, action: str) -> None:
        listed = await self._threads.run(lambda: list(log_parts.listing(self._objects, action)))
        placings = copying.placings(self._store, action)
        unneeded = [part for part in listed if not part.belongs(placings)]
        by_attempt = log_parts.by_attempt(listed, placings)
        for key, placed_at in placings.items():
            parts = by_attempt.get(key, [])
            await self._fetch(parts)
            if self._logs.size(key) > log_parts.end_of(parts):
                unneeded += await self._threads.run(
                    log_parts.extend, self._objects, self._logs, key, placed_at, parts
                )
        if unneeded:
            await self._copied()  # they may be a successor's, or named by the copy's store
            await self._threads.run(self._objects.delete, [part.name for part in unneeded])

    async def _fetch(self, parts: list[LogPart]) -> None:
        for part in parts:
            if part.end > self._logs.size(part.key):
                data = await self._threads.run(log_parts.read, self._objects, part)
                if part.belongs(copying.placings(self._store, part.key.action)):
                    self._append(part, data)

    def _append(self, part: LogPart, data: bytes) -> None:
        """Add fetched bytes to a log, which is no change for the bucket."""
        had_changed = part.key.action in self._changed
        self._logs.append(part.key, part.start, data)
        if not had_changed:
            self._changed.pop(part.key.action, None)
