"""Long work as a generator that pauses often, so that whoever runs it can serve others in between."""

import heapq
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")

# Each `yield` is a pause, and what it returns is the result. The work between two pauses is bounded.
Steps = Generator[None, None, T]

_AT_A_TIME = 500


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


def drained(items: list[T]) -> Iterator[T]:
    """Go through a list and empty it, so that its items are freed one by one and not all at the end."""
    items.reverse()
    while items:
        yield items.pop()


def let_go(items: list[T] | set[T]) -> Steps[None]:
    """Empty a large container. Freeing all that it has at once would be a long step."""
    while items:
        for _ in range(min(len(items), _AT_A_TIME)):
            items.pop()
        yield


def in_order(items: Iterable[T], key: Callable[[T], Any]) -> Steps[list[T]]:
    """Sort, as `sorted` does."""
    # The garbage collector scans a new list whole. The tuples made below set it off while these are short.
    result: list[T] = []
    runs = []
    keyed = ((key(item), number, item) for number, item in enumerate(items))
    for piece in pieces(keyed, _AT_A_TIME):
        runs.append(sorted(piece))
        yield
    for piece in pieces(heapq.merge(*map(drained, runs)), _AT_A_TIME):
        result += (item for _, _, item in piece)
        yield
    return result
