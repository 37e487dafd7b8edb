"""How the attempts on one node have fared: the faults of its own, and who is suspected of a loss there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rayfleet_actors.protocol.messages import AttemptKey

MOST_FAULTS = 3  # in a row, after which a node is closed
_FIRST_REST = 60.0
_LONGEST_REST = 900.0
_SEPARATED_FROM = 3  # losses in a row, so that two accidents delay nobody


@dataclass
class Health:
    """A closed node that cannot be replaced rests, and is then tried again. One more fault closes it anew."""

    faults: int = 0  # in a row
    cause: str | None = None  # of the latest
    rests_until: float | None = None  # in steady time
    next_rest: float = _FIRST_REST
    has_worked: bool = False

    @property
    def is_bad(self) -> bool:
        return self.faults >= MOST_FAULTS

    def note_fault(self, cause: str, now: float) -> bool:
        """Count a fault, and say whether it has closed the node."""
        self.faults += 1
        self.cause = cause
        if not self.is_bad or self.rests_until is not None:
            return False
        self.rests_until = now + self.next_rest
        self.next_rest = min(2 * self.next_rest, _LONGEST_REST)
        return True

    def note_work(self) -> None:
        """Note that an attempt has run to an end of its own. While the node rests, that was an old one."""
        self.has_worked = True
        if self.rests_until is None:
            self.faults = 0
            self.cause = None
            self.next_rest = _FIRST_REST


class Victim(NamedTuple):
    """An attempt that was on a node when something was lost there."""

    key: AttemptKey
    unit: str  # its group, or else its action
    losses: int  # in a row, with this one


# A `suspect` has been lost clearly more often than any of its neighbours.
Role = Literal["suspect", "neighbour", "stands_back"]


def roles_of(victims: Sequence[Victim]) -> dict[AttemptKey, Role]:
    """Tell an action that kills its nodes from those that are lost with it.

    It is there at each of their losses, so none of them gets ahead of it but by an earlier accident. While
    several are about level, half of them stand back and the others are tried alone. The halves take turns.
    """
    most = max(victim.losses for victim in victims)
    level = sorted({victim.unit for victim in victims if victim.losses >= max(most - 1, 1)})
    by_unit: dict[str, Role] = {}
    if len(level) == 1:
        by_unit[level[0]] = "suspect"
    elif most >= _SEPARATED_FROM:
        by_unit = dict.fromkeys(level[most % 2 :: 2], "stands_back")
    return {victim.key: by_unit.get(victim.unit, "neighbour") for victim in victims}
