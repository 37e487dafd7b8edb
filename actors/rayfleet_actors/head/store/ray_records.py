"""What is stored of an action's own Ray cluster: on the attempt that heads it, and on each worker."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Crew:
    """An attempt's workers."""

    named: tuple[int, ...] = ()  # the numbers in its latest wish
    failures: int = 0  # in a row
    # Rises with each failure that counts. Workers that were asked for in one round fail as one.
    round: int = 0
    not_before: float = 0.0  # the end of the pause after the latest failure
    cause: str | None = None  # of that failure


@dataclass(frozen=True, slots=True)
class Worker:
    """A worker's place in its parent's cluster."""

    cluster: str  # names the parent's attempt
    number: int
    address: str
    apart: bool = False
    round: int = 0  # its crew's, when it was asked for
