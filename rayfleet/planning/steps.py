"""Long work as a generator that pauses often, so that whoever runs it can serve others in between."""

import heapq
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")

# Each `yield` is a pause, and what it returns is the result. The work between two pauses is bounded.
Steps = Generator[None, None, T]

_SORTED_AT_A_TIME = 1000


def finish(steps: Steps[T]) -> T:
    """Do all the work at once."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def pieces(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while piece := list(islice(remaining, size)):
        yield piece


def gathered(items: Iterable[T], at_a_time: int = 1) -> Steps[list[T]]:
    """List what a lazy iterable makes, with a pause after every few."""
    found: list[T] = []
    for piece in pieces(items, at_a_time):
        found += piece
        yield
    return found


def in_order(items: Iterable[T], key: Callable[[T], Any]) -> Steps[list[T]]:
    """Sort, as `sorted` does."""
    runs = yield from gathered(sorted(piece, key=key) for piece in pieces(items, _SORTED_AT_A_TIME))
    return (yield from gathered(heapq.merge(*runs, key=key), _SORTED_AT_A_TIME // 10))
