"""The statements that the store has committed, kept in memory until the copy has them."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_MOST_BYTES = 32 * 2**20
_BYTES_OF_A_VALUE = 40

# The last statement of each commit. The number is in the store, so any copy of the file says how new it is.
COUNT_COMMIT = "UPDATE shelves SET value = value + 1 WHERE shelf = 'copy' AND key = 'commits'"

Statement = tuple[str, Sequence[object]]


class Commit(NamedTuple):
    number: int
    statements: list[Statement]
    size: int  # in memory, roughly


class Journal:
    """While it `has_gap`, it keeps nothing, and only a whole copy can bring the bucket up to date."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self.commits: deque[Commit] = deque()
        self.has_gap = True
        self._most_bytes = most_bytes
        self._bytes = 0
        self._last = 0

    def begin_after(self, number: int) -> None:
        """Keep the commits that follow this one."""
        self.give_up()
        self.has_gap = False
        self._last = number

    def add(self, statements: list[Statement]) -> None:
        if self.has_gap:
            return
        self._last += 1
        size = sum(_size_of(value) for _, values in statements for value in (None, *values))
        self.commits.append(Commit(self._last, statements, size))
        self._bytes += size
        if self._bytes > self._most_bytes:
            self.give_up()

    def drop_through(self, number: int) -> None:
        while self.commits and self.commits[0].number <= number:
            self._bytes -= self.commits.popleft().size

    def give_up(self) -> None:
        self.commits.clear()
        self._bytes = 0
        self.has_gap = True


def _size_of(value: object) -> int:
    return _BYTES_OF_A_VALUE + (len(value) if isinstance(value, str | bytes) else 0)
