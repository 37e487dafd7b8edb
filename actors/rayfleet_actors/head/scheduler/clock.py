"""The scheduler's two times, and its stopwatches.

Wall time is stored and shown. Deadlines use steady time, which nobody can set.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager


class Clock:
    """Calling it gives the wall time. It outlives a failed transaction, so no deadline begins anew."""

    def __init__(
        self, wall: Callable[[], float] = time.time, monotonic: Callable[[], float] = time.monotonic
    ) -> None:
        self._wall = wall
        self._monotonic = monotonic
        self._origin = wall() - monotonic()
        self._known_shift = 0
        self._ticked_at = self.steady()
        self._started: dict[Hashable, float] = {}
        self._read_this_tick: dict[Hashable, float] = {}

    def __call__(self) -> float:
        return self._wall()

    def steady(self) -> float:
        """Give the wall time as it would be if it had not been set since this clock was made."""
        return self._origin + self._monotonic()

    def steady_at(self, wall: float) -> float:
        """Give the steady time at which the wall clock, as it is set now, shows this."""
        return wall - self._shift()

    def _shift(self) -> int:
        # It is rounded, so that converting a time twice gives the same result.
        return round(self._wall() - self.steady())

    def started_at(self, *condition: Hashable) -> float:
        """Give the steady time since which a condition has held.

        Its stopwatch starts when it is first read, and runs for as long as it is read in every tick.
        """
        started_at = self._started.setdefault(condition, self.steady())
        self._read_this_tick[condition] = started_at
        return started_at

    def lasted(self, *condition: Hashable) -> float:
        """Read a condition's stopwatch, in seconds."""
        started_at = self.started_at(*condition)
        return self.steady() - started_at

    def reset(self, *condition: Hashable) -> None:
        self._started.pop(condition, None)
        self._read_this_tick.pop(condition, None)

    def take_step(self) -> int:
        """Say by how many seconds the wall clock has been set since a tick last took its step."""
        shift = self._shift()
        step = shift - self._known_shift
        self._known_shift = shift
        return step

    def before_step(self) -> float:
        """Give the wall time without the step that is yet to be taken, for times that it will move."""
        return self._wall() - (self._shift() - self._known_shift)

    def resume_from(self, wall: float) -> None:
        """Go on from a time that an earlier clock gave. If that is still to come, it makes a step back."""
        self._known_shift += max(math.ceil(wall - self.before_step()), 0)

    @contextmanager
    def ticking(self) -> Iterator[None]:
        """Surround one tick. While ticks fail no agent is spoken to, so the stopwatches stand still."""
        known_shift = self._known_shift
        try:
            yield
        except BaseException:
            self._known_shift = known_shift  # as what was done about a step is rolled back
            self._put_off(self.steady() - self._ticked_at)
            raise
        else:
            self._started = self._read_this_tick
        finally:
            self._read_this_tick = {}
            self._ticked_at = self.steady()

    def _put_off(self, seconds: float) -> None:
        now = self.steady()
        self._started = {condition: min(at + seconds, now) for condition, at in self._started.items()}
