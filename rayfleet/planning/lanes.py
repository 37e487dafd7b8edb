"""Pending requests, in lanes of equals: only a lane's first need ever be looked at.

Of very many lanes only the front of each project is looked at after every event; the rest take turns.
"""

from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from rayfleet.planning.model import Need, Request
from rayfleet.planning.placement.ledger import Ledger

Rank = tuple[int, int, int, float, int]

FRONT = 512  # lanes, shared between the projects
_LEAST_FRONT = 4  # of one project


class Ticket(NamedTuple):
    """One request, or a group."""

    submitted_at: float
    number: int
    requests: tuple[Request, ...]


class _Shape(NamedTuple):
    priority: int
    project: str
    needs: tuple[Need, ...]
    apart: int | None  # the number of a ticket that has the lane to itself


@dataclass(eq=False, slots=True)
class Lane:
    shape: _Shape
    priority: int
    project: str
    needs: tuple[Need, ...]
    tickets: list[Ticket] = field(default_factory=list)  # oldest first
    over_quota: bool = False
    passed_at: float | None = None  # when its first ticket was first overtaken
    covered: int = 0  # how many of its tickets have room on nodes that are on their way
    coming: tuple[str, ...] = ()  # those nodes' types

    @property
    def first(self) -> Ticket:
        return self.tickets[0]


class _Place(NamedTuple):
    """A lane's place among those of its project."""

    urgency: int
    submitted_at: float
    number: int
    lane: Lane


def _place(lane: Lane) -> _Place:
    return _Place(-lane.priority, lane.first.submitted_at, lane.first.number, lane)


def rank(ledger: Ledger, ticket: Ticket) -> Rank:
    """Lowest goes first: by priority, then the project that holds least, then age."""
    request = ticket.requests[0]
    priority = max(member.priority for member in ticket.requests)
    project = request.project
    return -priority, ledger.gpu_mib[project], ledger.milli_cpus[project], ticket.submitted_at, ticket.number


class Queue:
    def __init__(self) -> None:
        self.lanes: dict[_Shape, Lane] = {}
        self.fresh: dict[Lane, None] = {}  # yet to be tried on every node
        self.unchecked: dict[Lane, None] = {}  # yet to be compared with what is on offer
        self.named: Counter[str | None] = Counter()  # how many needs of lanes ask for each node
        self.version = 0
        self._order: dict[str, list[_Place]] = {}  # by project
        self._front: dict[Lane, None] = {}
        self._reordered = False
        self._where: dict[str, tuple[Lane, Ticket]] = {}
        self._numbers = 0

    def find(self, id: str) -> tuple[Lane, Ticket] | None:
        return self._where.get(id)

    def front(self) -> dict[Lane, None]:
        """All lanes, unless they are very many. One that comes to the front is fresh."""
        if self._reordered:
            self._reordered, earlier = False, self._front
            if len(self.lanes) <= FRONT:
                self._front = dict.fromkeys(self.lanes.values())
            else:
                each = max(FRONT // len(self._order), _LEAST_FRONT)
                self._front = {place.lane: None for order in self._order.values() for place in order[:each]}
            self.fresh.update({lane: None for lane in self._front if lane not in earlier})
        return self._front

    def stretch(self, start: int, length: int) -> list[Lane]:
        """Some lanes, counted through the projects, each in its order."""
        lanes: list[Lane] = []
        for order in self._order.values():
            lanes += (place.lane for place in order[start : start + length - len(lanes)])
            start = max(start - len(order), 0)
        return lanes

    def add(self, requests: tuple[Request, ...], *, apart: bool = False) -> Lane:
        self._numbers += 1
        return self._insert(Ticket(min(one.submitted_at for one in requests), self._numbers, requests), apart)

    def remove(self, lane: Lane, ticket: Ticket) -> None:
        position = bisect_left(lane.tickets, ticket)
        if position == 0:
            self._unlist(lane)
        del lane.tickets[position]
        if position == 0 and lane.tickets:
            self._list(lane)
        self.version += 1
        lane.covered -= position < lane.covered
        if position == 0:
            lane.passed_at = None
        for request in ticket.requests:
            del self._where[request.id]
        if not lane.tickets:
            del self.lanes[lane.shape]
            self.named -= Counter(need.node for need in lane.needs)
            self.fresh.pop(lane, None)
            self.unchecked.pop(lane, None)

    def set_apart(self, lane: Lane) -> Lane:
        """Give the lane's first ticket a lane of its own."""
        if lane.shape.apart is not None:
            return lane
        ticket, covered, passed_at = lane.first, min(lane.covered, 1), lane.passed_at
        self.remove(lane, ticket)
        own = self._insert(ticket, apart=True)
        own.covered, own.coming, own.passed_at = covered, lane.coming, passed_at
        return own

    def _insert(self, ticket: Ticket, apart: bool) -> Lane:
        requests = ticket.requests
        priority, needs = max(one.priority for one in requests), tuple(one.need for one in requests)
        shape = _Shape(priority, requests[0].project, needs, ticket.number if apart else None)
        if (lane := self.lanes.get(shape)) is None:
            lane = self.lanes[shape] = Lane(shape, priority, shape.project, needs)
            self.fresh[lane] = self.unchecked[lane] = None
            self.named.update(need.node for need in needs)
        elif ticket < lane.first:
            self._unlist(lane)
        insort(lane.tickets, ticket)
        if lane.first is ticket:
            self._list(lane)
        self.version += 1
        for request in requests:
            self._where[request.id] = lane, ticket
        return lane

    def _list(self, lane: Lane) -> None:
        self._reordered = True
        insort(self._order.setdefault(lane.project, []), _place(lane))

    def _unlist(self, lane: Lane) -> None:
        self._reordered, order = True, self._order[lane.project]
        del order[bisect_left(order, _place(lane))]
        if not order:
            del self._order[lane.project]
