"""The queue of waiting requests.

A *ticket* is one request, or a group that starts together. A *lane* is the tickets that have the same needs,
priority and project, oldest first. What is true of its first ticket is true of the rest, so the planner's
work grows with the number of lanes and not with that of requests.

Of very many lanes, only the *front* of each project is looked at after every event; the rest take turns.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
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
    requests: tuple[Request, ...]  # as they were queued; after a resize, only the lane has their needs


class _Shape(NamedTuple):
    """What the tickets of one lane have in common."""

    priority: int
    project: str
    needs: tuple[Need, ...]
    apart: int | None  # the number of a ticket that has the lane to itself
    sweeps: tuple[Hashable, ...]  # one for each need


@dataclass(eq=False, slots=True)
class Lane:
    shape: _Shape
    priority: int
    project: str
    needs: tuple[Need, ...]
    tickets: list[Ticket] = field(default_factory=list)  # oldest first
    over_quota: bool = False  # the quota was what last kept it from starting
    passed_at: float | None = None  # when its first ticket was first overtaken
    covered: int = 0  # how many of its tickets have room on nodes that are on their way
    coming: tuple[str, ...] = ()  # those nodes' types

    @property
    def first(self) -> Ticket:
        return self.tickets[0]

    @property
    def requests(self) -> tuple[Request, ...]:
        """Those of its first ticket."""
        return self.requests_of(self.first)

    def requests_of(self, ticket: Ticket) -> tuple[Request, ...]:
        """Give the requests of one of its tickets, with the needs that they have now."""
        if not any(self.shape.sweeps):
            return ticket.requests
        return tuple(replace(one, need=need) for one, need in zip(ticket.requests, self.needs, strict=True))


class Position(NamedTuple):
    """A lane's place among those of its project. The lowest goes first."""

    negated_priority: int
    submitted_at: float
    number: int
    lane: Lane


def position_of(lane: Lane) -> Position:
    first = lane.tickets[0]
    return Position(-lane.priority, first.submitted_at, first.number, lane)


def rank(ledger: Ledger, ticket: Ticket) -> Rank:
    """Give a ticket's sort key: the highest priority first, then the project that holds least, then age."""
    project = ticket.requests[0].project
    priority = max(member.priority for member in ticket.requests)
    return -priority, ledger.gpu_mib[project], ledger.milli_cpus[project], ticket.submitted_at, ticket.number


class Queue:
    def __init__(self) -> None:
        self.lanes: dict[_Shape, Lane] = {}
        self.fresh: dict[Lane, None] = {}  # yet to be tried on every node
        self.unchecked: dict[Lane, None] = {}  # yet to be compared with what is on offer
        self.named: Counter[str | None] = Counter()  # how many needs of lanes ask for each node
        self.version = 0  # rises with every change
        self._order: dict[str, list[Position]] = {}  # by project
        self._front: dict[Lane, None] = {}
        self._reordered = False
        self._where: dict[str, tuple[Lane, Ticket]] = {}
        self._of_sweep: dict[Hashable, dict[Lane, None]] = {}
        self._numbers = 0

    def find(self, id: str) -> tuple[Lane, Ticket] | None:
        return self._where.get(id)

    def front(self) -> dict[Lane, None]:
        """Give the lanes at the front: all, unless they are very many. One that gets there is fresh."""
        if self._reordered:
            self._reordered = False
            earlier = self._front
            self._front = self._first_lanes()
            self.fresh.update({lane: None for lane in self._front if lane not in earlier})
        return self._front

    def _first_lanes(self) -> dict[Lane, None]:
        if len(self.lanes) <= FRONT:
            return dict.fromkeys(self.lanes.values())
        each = max(FRONT // len(self._order), _LEAST_FRONT)
        return {position.lane: None for order in self._order.values() for position in order[:each]}

    def stretch(self, start: int, length: int) -> list[Lane]:
        """List `length` lanes from number `start` on, counting through one project after another."""
        lanes: list[Lane] = []
        for order in self._order.values():
            end = start + length - len(lanes)
            lanes += (position.lane for position in order[start:end])
            start = max(start - len(order), 0)
        return lanes

    def add(self, requests: tuple[Request, ...], *, apart: bool = False) -> Lane:
        """Queue the requests as one ticket; if `apart`, in a lane of its own."""
        number = requests[0].order or self._numbers + 1
        self._numbers = max(self._numbers, number)
        submitted_at = min(request.submitted_at for request in requests)
        return self._insert(Ticket(submitted_at, number, requests), apart)

    def remove(self, lane: Lane, ticket: Ticket) -> None:
        ahead = bisect_left(lane.tickets, ticket)
        if ahead:
            del lane.tickets[ahead]
        else:
            self._remove_first(lane)
        self.version += 1
        if ahead < lane.covered:
            lane.covered -= 1
        for request in ticket.requests:
            self._where.pop(request.id, None)  # a copy does not know where its original's requests are
        if not lane.tickets:
            self._close(lane)

    def _open(self, lane: Lane) -> None:
        self.lanes[lane.shape] = lane
        self.named.update(need.node for need in lane.needs)
        for sweep in filter(None, lane.shape.sweeps):
            self._of_sweep.setdefault(sweep, {})[lane] = None

    def _close(self, lane: Lane) -> None:
        del self.lanes[lane.shape]
        self.named -= Counter(need.node for need in lane.needs)
        self.fresh.pop(lane, None)
        self.unchecked.pop(lane, None)
        for sweep in set(filter(None, lane.shape.sweeps)):
            del self._of_sweep[sweep][lane]
            if not self._of_sweep[sweep]:
                del self._of_sweep[sweep]

    def resize(self, sweep: Hashable, resized: Callable[[Need], Need]) -> list[Lane]:
        """Change the needs of one sweep's requests without touching its tickets, and list its lanes."""
        lanes = list(self._of_sweep.get(sweep, ()))
        for lane in lanes:
            del self.lanes[lane.shape]
        for lane in lanes:
            pairs = zip(lane.needs, lane.shape.sweeps, strict=True)
            lane.needs = tuple(resized(need) if its_sweep == sweep else need for need, its_sweep in pairs)
            lane.shape = lane.shape._replace(needs=lane.needs)
            self.lanes[lane.shape] = lane
            self._start_afresh(lane)
        return lanes

    def start_afresh(self) -> None:
        """Forget all that was found out about the lanes."""
        for lane in self.lanes.values():
            self._start_afresh(lane)

    def _start_afresh(self, lane: Lane) -> None:
        lane.over_quota = False
        lane.covered = 0
        lane.coming = ()
        self.fresh[lane] = None
        self.unchecked[lane] = None
        self.version += 1

    def copy(self, lanes: Iterable[Lane]) -> tuple["Queue", dict[Lane, Lane]]:
        """Make a queue of these lanes, and give the copy of each. It can `find` only what is added to it."""
        queue = Queue()
        queue._numbers = self._numbers
        copies = {lane: replace(lane, tickets=lane.tickets.copy()) for lane in lanes if lane.tickets}
        for lane in copies.values():
            queue._open(lane)
            queue._list(lane)
        queue._front = dict.fromkeys(copies.values())
        queue.fresh = {copies[lane]: None for lane in copies if lane in self.fresh}
        return queue, copies

    def _remove_first(self, lane: Lane) -> None:
        self._unlist(lane)
        del lane.tickets[0]
        lane.passed_at = None
        if lane.tickets:
            self._list(lane)

    def set_apart(self, lane: Lane) -> Lane:
        """Give the lane's first ticket a lane of its own."""
        if lane.shape.apart is not None:
            return lane
        ticket = lane.first._replace(requests=lane.requests)
        covered = min(lane.covered, 1)
        passed_at = lane.passed_at
        self.remove(lane, lane.first)
        own = self._insert(ticket, apart=True)
        own.covered = covered
        own.coming = lane.coming
        own.passed_at = passed_at
        return own

    def _insert(self, ticket: Ticket, apart: bool) -> Lane:
        requests = ticket.requests
        priority = max(request.priority for request in requests)
        needs = tuple(request.need for request in requests)
        sweeps = tuple(request.sweep for request in requests)
        shape = _Shape(priority, requests[0].project, needs, ticket.number if apart else None, sweeps)
        lane = self.lanes.get(shape)
        if lane is None:
            lane = Lane(shape, priority, shape.project, needs)
            self._open(lane)
            self.fresh[lane] = None
            self.unchecked[lane] = None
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
        insort(self._order.setdefault(lane.project, []), position_of(lane))

    def _unlist(self, lane: Lane) -> None:
        self._reordered = True
        order = self._order[lane.project]
        del order[bisect_left(order, position_of(lane))]
        if not order:
            del self._order[lane.project]
