"""What is free on one node, real or imagined, and whether a need fits there.

`Hardware` is what a node has, and `Room` what is left of it. A `Grant` is the cards that a need would get.
Throughout the planner, `at` is a position, such as that of a card among its node's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rayfleet.planning.model import ALL_CARDS, Need
from rayfleet.planning.needs import hardest_first, model_matches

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
    disk_mib: int = UNMEASURED

    def admits(self, need: Need) -> bool:
        """Say whether the need's `node`, `spot` and `models` allow this node, whatever its size."""
        if need.node is not None and need.node != self.type and need.node not in self.names:
            return False
        return need.spot in (None, self.spot) and (not need.models or bool(self.cards_for(need)))

    def cards_for(self, need: Need) -> list[int]:
        """List the positions of the usable cards of a model that the need allows."""
        return [
            at
            for at, size in enumerate(self.sizes)
            if size and (not need.models or model_matches(need.models, self.models[at]))
        ]

    def empty(self) -> "Room":
        return Room(self, list(self.sizes), self.sizes, self.milli_cpus, self.memory_mib, self.disk_mib)

    def suits(self, need: Need) -> bool:
        """Say whether the need would fit, were the node empty."""
        return self.empty().fit(need) is not None

    def suits_any(self, needs: Iterable[Need]) -> bool:
        return any(map(self.suits, needs))

    def share(self, need: Need, gpu_mib: int) -> float:
        """Give the largest fraction that the need takes of any of the node's resources."""
        pairs = (
            (gpu_mib, sum(self.sizes)),
            (need.milli_cpus, self.milli_cpus),
            (need.memory_mib, self.memory_mib),
        )
        return min(1.0, max((taken / total for taken, total in pairs if total), default=0.0))


class Teammate(NamedTuple):
    """Marks a card on which a member of a team is."""

    team: str
    at: int
    apart: bool


@dataclass(slots=True)
class Room:
    hardware: Hardware
    free: list[int]  # MiB on each card
    whole_at: Sequence[int]  # a card with this much free can be handed out whole
    milli_cpus: int
    memory_mib: int
    disk_mib: int
    data: frozenset[str] = frozenset()  # the datasets whose disk is taken
    teammates: tuple[Teammate, ...] = ()

    def copy(self) -> "Room":
        return Room(
            self.hardware,
            self.free.copy(),
            self.whole_at,
            self.milli_cpus,
            self.memory_mib,
            self.disk_mib,
            self.data,
            self.teammates,
        )

    def barred(self, need: Need) -> set[int]:
        """Give the positions of the cards that the need may not share with the rest of its team."""
        return {one.at for one in self.teammates if one.team == need.team and (one.apart or need.apart)}

    def disk_for(self, need: Need) -> int:
        """Give the disk that the need would take, beyond the data that it shares with others here."""
        return sum(dataset.mib for dataset in need.data if dataset.key not in self.data)

    def has_disk_for(self, need: Need) -> bool:
        # Data that is only promised may overdraw the disk, and sharing it must not make it seem free.
        return not need.data or self.disk_for(need) <= self.disk_mib

    def fit(self, need: Need) -> Grant | None:
        """Choose the tightest cards that have room for the need; None if it does not fit."""
        # Asking for none of something succeeds even where a restored placement has overdrawn it.
        if need.milli_cpus > max(self.milli_cpus, 0) or need.memory_mib > max(self.memory_mib, 0):
            return None
        if not self.hardware.admits(need) or not self.has_disk_for(need):
            return None
        grant = self._cards(need) if need.gpus else ()
        if grant and need.most_mib is not None and need.most_mib < total(grant) < UNMEASURED:
            return None
        return grant

    def take(self, need: Need, grant: Grant) -> None:
        self.milli_cpus -= need.milli_cpus
        self.memory_mib -= need.memory_mib
        if need.data:
            self.disk_mib -= self.disk_for(need)
            self.data = self.data.union(dataset.key for dataset in need.data)
        for at, mib in grant:
            self.free[at] -= max(mib, self.hardware.sizes[at]) if need.whole else mib
            if need.team:
                self.teammates += (Teammate(need.team, at, need.apart),)

    def put(self, need: Need, most: int = 1) -> int:
        """Take the need as often as it fits, up to `most` times. Returns how often."""
        for done in range(most):
            grant = self.fit(need)
            if grant is None:
                return done
            self.take(need, grant)
        return most

    def _cards(self, need: Need) -> Grant | None:
        free = self.free
        least = need.gpu_mib or 1
        usable = self.hardware.cards_for(need)
        count = len(usable) if need.gpus == ALL_CARDS else need.gpus
        if need.team:
            barred = self.barred(need)
            usable = [at for at in usable if at not in barred]
        if need.whole:
            usable = [at for at in usable if free[at] >= self.whole_at[at]]
        fitting = sorted((free[at], at) for at in usable if free[at] >= least)
        if 0 < count <= len(fitting):
            return tuple(sorted((at, mib if need.whole else least) for mib, at in fitting[:count]))
        return self._split(need, usable) if need.split else None

    def _split(self, need: Need, usable: list[int]) -> Grant | None:
        """Spread the need over as few cards as possible, by taking the emptiest first."""
        free = self.free
        lacking = need.gpu_mib or 1
        pieces = []
        for at in sorted((at for at in usable if free[at] > 0), key=lambda at: -free[at]):
            pieces.append((at, free[at] if need.whole else min(free[at], lacking)))
            lacking -= free[at]
            if lacking <= 0:
                return tuple(sorted(pieces))
        return None


def total(grant: Grant) -> int:
    return sum(mib for _, mib in grant)


class Seat(NamedTuple):
    room: int  # its position among those given
    grant: Grant


def seat(needs: Sequence[Need], rooms: Sequence[Room]) -> list[Seat | None]:
    """Find a seat for each need, or None, filling the fullest rooms first. The rooms are left as they are."""
    fullest_first = sorted(range(len(rooms)), key=lambda at: (sum(rooms[at].free), rooms[at].milli_cpus))
    used: dict[int, Room] = {}
    tried: dict[Need, int] = {}  # rooms only shrink, so an equal need goes on from here
    seats: list[Seat | None] = [None] * len(needs)
    for member in hardest_first(needs):
        need = needs[member]
        for step in range(tried.get(need, 0), len(fullest_first)):
            tried[need] = step
            at = fullest_first[step]
            grant = used.get(at, rooms[at]).fit(need)
            if grant is not None:
                used.setdefault(at, rooms[at].copy()).take(need, grant)
                seats[member] = Seat(at, grant)
                break
    return seats


def seat_all(needs: Sequence[Need], rooms: Sequence[Room]) -> list[Seat] | None:
    """Find a seat for every need, or return None."""
    seats = [found for found in seat(needs, rooms) if found]
    return seats if len(seats) == len(needs) else None


def unseated(needs: Sequence[Need], rooms: Sequence[Room]) -> list[Need]:
    """List the needs that are left over once the rooms are filled."""
    return [need for need, found in zip(needs, seat(needs, rooms), strict=True) if found is None]
