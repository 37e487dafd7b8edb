"""Splits the nodes' bills between the actions that ran on them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter, itemgetter

from rayfleet.errors import InvalidInput
from rayfleet.planning.steps import Steps, finish, in_order, let_go, pieces

UNLABELLED = "(none)"
PLAIN_RAY = "plain Ray"
KEPT_WARM = "kept warm"
_HOUR = 3600
_AT_A_TIME = 50

# The part of a stay that lies within one rental: its line's name, its start and end, and its two shares.
_Visit = tuple[str, float, float, float, float]


@dataclass(frozen=True, slots=True)
class Rental:
    """One spell of a node's billing. One that still lasts ends now. Those of a node do not overlap."""

    node: str
    type: str
    price: float | None  # dollars an hour
    start: float
    end: float
    plain_ray: bool = False  # the node was rented for plain Ray work, and not for the fleet
    warm: bool = False  # it stood empty, and was kept for an action's `keep_warm`


@dataclass(frozen=True, slots=True)
class Stay:
    """One attempt's time on a node, with the shares of its Placement."""

    action: str
    node: str
    start: float
    end: float
    share: float
    whole_share: float
    project: str = "default"
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Line:
    """One line of a bill."""

    name: str
    dollars: float | None = None  # of its priced hours; None if it has none
    whole_card_dollars: float | None = None
    node_hours: float = 0.0
    unpriced_node_hours: float = 0.0  # those of `node_hours` whose price is unknown

    def add(self, price: float | None, hours: float, whole_hours: float) -> None:
        self.node_hours += hours
        if price is None:
            self.unpriced_node_hours += hours
        else:
            self.dollars = (self.dollars or 0.0) + price * hours
            self.whole_card_dollars = (self.whole_card_dollars or 0.0) + price * whole_hours


@dataclass(frozen=True, slots=True)
class Bill:
    """Where the money went. `lines`, `plain_ray`, `warm` and `idle` add up to `total`."""

    lines: list[Line]  # dearest first
    plain_ray: Line
    warm: Line
    idle: Line
    total: Line


def attempt_cost(price: float | None, share: float, seconds: float) -> float | None:
    """Price one attempt. The bill charges less only while a node's shares add up to more than all of it."""
    return None if price is None else price * share * max(seconds, 0.0) / _HOUR


def bill(
    rentals: Iterable[Rental], stays: Iterable[Stay], by: str = "action", since: float = float("-inf")
) -> Bill:
    """Split the rentals' cost `by` action, project, type or label:KEY. Time before `since` is left out."""
    return finish(bill_in_steps(rentals, stays, by, since))


def bill_in_steps(rentals: Iterable[Rental], stays: Iterable[Stay], by: str, since: float) -> Steps[Bill]:
    if by not in ("action", "project", "type") and not (by.startswith("label:") and by != "label:"):
        raise InvalidInput(f"costs cannot be split by {by[:40]!r}; use action, project, type or label:KEY")
    in_time = yield from in_order(rentals, key=attrgetter("end"))
    spells = []
    on_node: dict[str, list[_Spell]] = defaultdict(list)
    for rental in in_time:
        if rental.end > max(rental.start, since):
            spells.append(_Spell(rental, max(rental.start, since)))
            on_node[rental.node].append(spells[-1])
        yield
    for piece in pieces(stays, _AT_A_TIME):
        for stay in piece:
            _note_stay(stay, on_node.get(stay.node, []), by)
        yield
    lines: dict[str, Line] = {}
    result = Bill([], Line(PLAIN_RAY), Line(KEPT_WARM), Line("idle"), Line("total"))
    for spell in spells:
        yield from _charge(spell, lines, result)
    # Not sooner: while as much is freed as is made, the garbage collector saves it all for one long pause.
    for spell in spells:
        yield from let_go(spell.visits)
    unsorted = (lines.popitem()[1] for _ in range(len(lines)))
    dearest_first = yield from in_order(unsorted, key=lambda line: (-(line.dollars or 0), line.name))
    return replace(result, lines=dearest_first)


@dataclass(slots=True)
class _Spell:
    """The part of a rental that is billed, with what ran in it."""

    rental: Rental
    start: float
    visits: list[_Visit] = field(default_factory=list)


def _note_stay(stay: Stay, spells: list[_Spell], by: str) -> None:
    """Enter a stay in each of its node's spells that it overlaps. They are in order of time."""
    first = bisect_right(spells, stay.start, key=attrgetter("rental.end"))
    for at in range(first, len(spells)):
        spell = spells[at]
        arrival = max(stay.start, spell.start)
        departure = min(stay.end, spell.rental.end)
        if arrival >= departure:
            return
        name = _line_name(by, stay, spell.rental)
        spell.visits.append((name, arrival, departure, stay.share, stay.whole_share))


def _line_name(by: str, stay: Stay, rental: Rental) -> str:
    if by.startswith("label:"):
        return stay.labels.get(by.removeprefix("label:"), UNLABELLED)
    return {"action": stay.action, "project": stay.project, "type": rental.type}[by]


def _charge(spell: _Spell, lines: dict[str, Line], result: Bill) -> Steps[None]:
    """Add one spell to the lines of what ran in it, and to the bill's sums."""
    rental = spell.rental
    meter = _Meter(spell.start)
    used = 0.0
    whole = 0.0
    moves = yield from in_order(_moves(spell.visits), key=itemgetter(0, 1))
    for piece in pieces(moves, _AT_A_TIME):
        for time, arrives, index in piece:
            visit = spell.visits[index]
            meter.advance(time)
            if arrives:
                meter.arrive(index, visit)
                continue
            hours, whole_hours = meter.depart(index, visit)
            lines.setdefault(visit[0], Line(visit[0])).add(rental.price, hours, whole_hours)
            used += hours
            whole += whole_hours
        yield
    meter.advance(rental.end)
    hours = (rental.end - spell.start) / _HOUR
    # Whole cards would have left idle the cards that these actions left idle.
    empty = meter.empty_seconds / _HOUR
    unused = result.warm if rental.warm else result.idle
    rest = result.plain_ray if rental.plain_ray else unused
    rest.add(rental.price, max(hours - used, 0.0), empty)
    result.total.add(rental.price, hours, whole + empty)
    yield


def _moves(visits: list[_Visit]) -> Iterator[tuple[float, bool, int]]:
    for index, (_, arrival, departure, _, _) in enumerate(visits):
        yield arrival, True, index
        yield departure, False, index


class _Meter:
    """Follows the shares of one node through time."""

    def __init__(self, start: float) -> None:
        self.empty_seconds = 0.0  # of the node, had the actions taken whole cards
        self._time = start
        self._clock = 0.0  # runs slow while the shares exceed the node, so that it is never charged twice
        self._shares = 0.0
        self._whole_shares = 0.0
        self._began: dict[int, float] = {}  # the clock at each visit's arrival

    def advance(self, time: float) -> None:
        passed = time - self._time
        self._clock += passed / max(self._shares, 1.0)
        self.empty_seconds += passed * max(1.0 - self._whole_shares, 0.0)
        self._time = time

    def arrive(self, index: int, visit: _Visit) -> None:
        _, _, _, share, whole_share = visit
        self._shares += share
        self._whole_shares += whole_share
        self._began[index] = self._clock

    def depart(self, index: int, visit: _Visit) -> tuple[float, float]:
        """Give the visit's node-hours, as it was and with whole cards."""
        _, arrival, departure, share, whole_share = visit
        self._shares -= share
        self._whole_shares -= whole_share
        hours = share * (self._clock - self._began.pop(index)) / _HOUR
        had_whole_cards = whole_share == share
        return hours, hours if had_whole_cards else whole_share * (departure - arrival) / _HOUR
