"""Carries out the order that ends an attempt, and keeps its grace through a restart of the agent."""

import time
from collections.abc import Awaitable, Callable

from rayfleet_actors.agent.launchers.launcher import Exit, Running
from rayfleet_actors.agent.records import AttemptRecord, Ending
from rayfleet_actors.agent.supervisor.clocks import monotonic_of, stamp
from rayfleet_actors.agent.supervisor.folders import add_to_record
from rayfleet_actors.protocol.messages import Outcome

_SHORT_GRACE = 5.0
_IN_A_HURRY = ("overrun", "out_of_memory")  # its neighbours are short of memory for as long as it stays


class Stopper:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.ending: Ending | None = None
        self._ordered_at = 0.0  # on the monotonic clock
        self.was_signalled = False  # by an earlier agent

    def resume(self, record: AttemptRecord) -> None:
        if record.ending:
            self.ending = record.ending
            self._ordered_at = monotonic_of(record.ending.ordered_at, record.ending_stamp)
            self.was_signalled = True

    def order(self, outcome: Outcome, reason: str | None, grace: float = 0) -> None:
        if outcome in _IN_A_HURRY:
            grace = min(grace, _SHORT_GRACE)
        self.ending = Ending(outcome, reason, time.time(), grace)
        self._ordered_at = time.monotonic()

    def signal(self, running: Running) -> None:
        assert self.ending
        self._record()
        running.end(max(0.0, self._ordered_at + self.ending.grace - time.monotonic()))

    async def look_and_signal(self, running: Running, look: Callable[[Running], Awaitable[None]]) -> None:
        """Signal it after a look, which takes none of its grace."""
        assert self.ending
        self._record()
        await look(running)
        self.order(self.ending.outcome, self.ending.reason, self.ending.grace)
        self.signal(running)

    def as_seen_from(self, end: Exit) -> Ending | None:
        """Give the order, dated by the same clock as the end, though that may have been set in between."""
        if self.ending is None or end.at is None:
            return self.ending
        took = monotonic_of(end.at, end.stamp) - self._ordered_at
        return self.ending._replace(ordered_at=end.at - took)

    def _record(self) -> None:
        add_to_record(self._folder, ending=self.ending, ending_stamp=stamp(self._ordered_at))
