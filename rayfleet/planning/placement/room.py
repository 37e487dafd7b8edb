"""What is free on one node, real or imagined, and whether a need fits there."""

from collections.abc import Sequence
from dataclasses import dataclass

from rayfleet.planning.model import ALL_CARDS, Need
from rayfleet.planning.needs import bulk, model_matches

UNMEASURED = 2**41  # stands for a size that nobody knows yet: larger than any that can be asked for

Grant = tuple[tuple[int, int], ...]  # (position among the node's cards, MiB)


@dataclass(frozen=True, slots=True)
class Hardware:
    type: str
    spot: bool
    milli_cpus: int
    memory_mib: int
    sizes: tuple[int, ...]  # 0 for a card that cannot be used
    models: tuple[str, ...]
    names: tuple[str, ...] = ()  # the node's id and name

    def admits(self, need: Need) -> bool:
        if need.node is not None and need.node != self.type and need.node not in self.names:
            return False
        return need.spot in (None, self.spot) and (not need.models or bool(self.cards_for(need)))

    def cards_for(self, need: Need) -> list[int]:
        return [
            at
            for at, size in enumerate(self.sizes)
            if size and (not need.models or model_matches(need.models, self.models[at]))
        ]

    def empty(self) -> "Room":
        return Room(self, list(self.sizes), self.sizes, self.milli_cpus, self.memory_mib)

    def holds(self, need: Need) -> bool:
        return self.empty().fit(need) is not None

    def share(self, need: Need, gpu_mib: int) -> float:
        """The largest fraction that it takes of any of the node's resources."""
        pairs = (
            (gpu_mib, sum(self.sizes)),
            (need.milli_cpus, self.milli_cpus),
            (need.memory_mib, self.memory_mib),
        )
        return min(1.0, max((taken / total for taken, total in pairs if total), default=0.0))


@dataclass(slots=True)
class Room:
    hardware: Hardware
    free: list[int]
    whole_at: Sequence[int]  # a card with this much free can be handed out whole
    milli_cpus: int
    memory_mib: int

    def copy(self) -> "Room":
        return Room(self.hardware, self.free.copy(), self.whole_at, self.milli_cpus, self.memory_mib)

    def fit(self, need: Need) -> Grant | None:
        """The tightest cards that hold the need."""
        # Asking for none of something succeeds even where a restored placement has overdrawn it.
        if need.milli_cpus > max(self.milli_cpus, 0) or need.memory_mib > max(self.memory_mib, 0):
            return None
        if not self.hardware.admits(need):
            return None
        grant = self._cards(need) if need.gpus else ()
        if grant and need.most_mib is not None and need.most_mib < total(grant) < UNMEASURED:
            return None
        return grant

    def take(self, need: Need, grant: Grant) -> None:
        self.milli_cpus -= need.milli_cpus
        self.memory_mib -= need.memory_mib
        for at, mib in grant:
            self.free[at] -= max(mib, self.hardware.sizes[at]) if need.whole else mib

    def put(self, need: Need, most: int = 1) -> int:
        """Take the need as often as it fits, up to `most` times."""
        for done in range(most):
            if (grant := self.fit(need)) is None:
                return done
            self.take(need, grant)
        return most

    def _cards(self, need: Need) -> Grant | None:
        allowed, free, least = self.hardware.cards_for(need), self.free, need.gpu_mib or 1
        count = len(allowed) if need.gpus == ALL_CARDS else need.gpus
        usable = [at for at in allowed if free[at] >= self.whole_at[at]] if need.whole else allowed
        fitting = sorted((free[at], at) for at in usable if free[at] >= least)
        if 0 < count <= len(fitting):
            return tuple(sorted((at, mib if need.whole else least) for mib, at in fitting[:count]))
        if not need.split:
            return None
        pieces = []
        for at in sorted((at for at in usable if free[at] > 0), key=lambda at: -free[at]):
            pieces.append((at, free[at] if need.whole else min(free[at], least)))
            least -= free[at]
            if least <= 0:
                return tuple(sorted(pieces))
        return None


def total(grant: Grant) -> int:
    return sum(mib for _, mib in grant)


def seat(needs: Sequence[Need], rooms: Sequence[Room]) -> list[tuple[int, Grant] | None]:
    """For each need, the index of a room and the cards in it, or None. The rooms are left as they are."""
    order = sorted(range(len(rooms)), key=lambda at: (sum(rooms[at].free), rooms[at].milli_cpus))
    used: dict[int, Room] = {}
    tried: dict[Need, int] = {}  # rooms only shrink, so an equal need goes on from here
    seats: list[tuple[int, Grant] | None] = [None] * len(needs)
    for member in sorted(range(len(needs)), key=lambda member: bulk(needs[member]), reverse=True):
        need = needs[member]
        for step in range(tried.get(need, 0), len(order)):
            tried[need], at = step, order[step]
            if (grant := used.get(at, rooms[at]).fit(need)) is not None:
                used.setdefault(at, rooms[at].copy()).take(need, grant)
                seats[member] = at, grant
                break
    return seats
