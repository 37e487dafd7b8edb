"""Splits the nodes' bills between the actions that ran on them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rayfleet.errors import InvalidInput

UNLABELLED = "(none)"
_HOUR = 3600


@dataclass(frozen=True, slots=True)
class Rental:
    """One spell of a node's billing. One that still lasts ends now."""

    node: str
    type: str
    price: float | None  # dollars an hour
    start: float
    end: float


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
    """Where the money went. `lines` and `idle` add up to `total`."""

    lines: list[Line]  # dearest first
    idle: Line
    total: Line


def attempt_cost(price: float | None, share: float, seconds: float) -> float | None:
    """Price one attempt. The bill charges less only while a node's shares add up to more than all of it."""
    return None if price is None else price * share * max(seconds, 0.0) / _HOUR


def bill(
    rentals: Iterable[Rental], stays: Iterable[Stay], by: str = "action", since: float = float("-inf")
) -> Bill:
    """Split the rentals' cost `by` action, project, type or label:KEY. Time before `since` is left out."""
    if by not in ("action", "project", "type") and not (by.startswith("label:") and by != "label:"):
        raise InvalidInput(f"costs cannot be split by {by[:40]!r}; use action, project, type or label:KEY")
    on_node = defaultdict(list)
    for stay in stays:
        on_node[stay.node].append(stay)
    lines: dict[str, Line] = {}
    idle = Line("idle")
    total = Line("total")
    for rental in rentals:
        start = max(rental.start, since)
        if rental.end <= start:
            continue
        used = 0.0
        whole = 0.0
        charges, empty = _split(start, rental.end, on_node[rental.node])
        for stay, hours, whole_hours in charges:
            name = _line_name(by, stay, rental)
            lines.setdefault(name, Line(name)).add(rental.price, hours, whole_hours)
            used += hours
            whole += whole_hours
        hours = (rental.end - start) / _HOUR
        # Whole cards would have left idle the cards that these actions left idle.
        idle.add(rental.price, max(hours - used, 0.0), empty)
        total.add(rental.price, hours, whole + empty)
    return Bill(sorted(lines.values(), key=lambda line: (-(line.dollars or 0), line.name)), idle, total)


def _line_name(by: str, stay: Stay, rental: Rental) -> str:
    if by.startswith("label:"):
        return stay.labels.get(by.removeprefix("label:"), UNLABELLED)
    return {"action": stay.action, "project": stay.project, "type": rental.type}[by]


def _split(start: float, end: float, stays: Sequence[Stay]) -> tuple[list[tuple[Stay, float, float]], float]:
    """Give each stay's node-hours, as it was and with whole cards; and the hours idle with whole cards."""
    clock = 0.0  # runs slow while the shares exceed the node, so that it is never charged more than once
    shares = 0.0
    whole_shares = 0.0
    empty = 0.0
    last = start
    began: dict[int, tuple[float, float]] = {}  # the clock and the time at each stay's arrival
    charges = []
    for time, arrives, index in sorted(_moves(start, end, stays)):
        stay = stays[index]
        clock += (time - last) / max(shares, 1.0)
        empty += (time - last) * max(1.0 - whole_shares, 0.0)
        last = time
        shares += stay.share if arrives else -stay.share
        whole_shares += stay.whole_share if arrives else -stay.whole_share
        if arrives:
            began[index] = clock, time
        else:
            clock_then, since = began.pop(index)
            hours = stay.share * (clock - clock_then) / _HOUR
            had_whole_cards = stay.whole_share == stay.share
            whole_hours = hours if had_whole_cards else stay.whole_share * (time - since) / _HOUR
            charges.append((stay, hours, whole_hours))
    return charges, (empty + end - last) / _HOUR


def _moves(start: float, end: float, stays: Sequence[Stay]) -> Iterator[tuple[float, bool, int]]:
    for index, stay in enumerate(stays):
        arrival = max(stay.start, start)
        departure = min(stay.end, end)
        if arrival < departure:
            yield arrival, True, index
            yield departure, False, index
