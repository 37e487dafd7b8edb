"""Learns the pauses of a file that is written too often ever to be left alone for its settling time."""

from rayfleet.storage.scanning import Found
from rayfleet_actors.agent.saving.contents import ONE_WRITE_BYTES

_LEAST_WAIT = 0.02  # a second write within one tick of the files' clock would not show
_CYCLES_TO_LEARN = 2  # the pause between them has been watched from its start to its end


def changed_at(found: Found) -> float:
    return found.changed_ns / 1e9  # which also tells of a rename, and cannot be set


class Rhythm:
    """What the looks of one save have seen of a file, or of a numbered series of files.

    One checkpoint may consist of many writes, so only after the long settling time do they count as a habit.
    A file that is replaced as a whole shows its habit at once.
    """

    def __init__(self, short: float, long: float, is_habit: bool = False) -> None:
        self._short = short
        self._long = long
        self.is_habit = is_habit
        self._first_look: float | None = None
        self._last: Found | None = None
        self._cycles = 0
        self._pauses: dict[float, float] = {}  # by the time of a look: how long it had been left alone

    def see(self, found: Found, now: float, lost_entries: bool) -> None:
        """Note a look at the file, or at the latest of the series. A folder may have lost saved entries."""
        if self._first_look is None:
            self._first_look = now
        last = self._last
        self._last = found
        is_written = last is not None and last.changed_ns != found.changed_ns
        if last and is_written and (self.is_habit or (_is_replaced(last, found) and not lost_entries)):
            self._cycles += 1
        self._pauses = {at: pause for at, pause in self._pauses.items() if now - at <= self._long}
        self._pauses[now] = now - changed_at(found)
        self.is_habit = self.is_habit or self._is_learned(now)

    def settling_time(self, now: float) -> float:
        if not self._is_learned(now):
            return self._short
        half_a_pause = max(self._pauses.values()) / 2
        return min(self._short, max(half_a_pause, _LEAST_WAIT))

    def _is_learned(self, now: float) -> bool:
        watched = 0 if self._first_look is None else now - self._first_look
        has_come_round = self._cycles >= _CYCLES_TO_LEARN and watched >= self._short / 2
        return has_come_round or watched >= self._long


def _is_replaced(before: Found, after: Found) -> bool:
    """Whether a file was renamed into place, or overwritten by one write, and not just added to."""
    if before.path != after.path:
        return False
    return before.inode != after.inode or after.size <= before.size < ONE_WRITE_BYTES
