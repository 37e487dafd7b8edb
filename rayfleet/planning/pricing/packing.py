"""Finds the cheapest set of new nodes for some needs.

The search is depth first. Each step adds a *filling*, which is one type of node and how many of each need go
on it, and repeats it while it is plainly needed. The most promising filling is tried first, so once the
budget of trials is spent the search is merely greedy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rayfleet.planning.model import Need
from rayfleet.planning.needs import hardest_first
from rayfleet.planning.placement.room import Room, total
from rayfleet.planning.pricing.market import Market, Offer, Stock
from rayfleet.planning.pricing.outlook import TOLERANCE, Outlook

_BUDGET = 3000  # trials of a need in a node
_MOST_PATTERNS = 32  # different fillings in one packing; the rest is for the next call

Counts = tuple[int, ...]  # one for each need


@dataclass(frozen=True, slots=True)
class Packing:
    nodes: tuple[tuple[Offer, Counts], ...]
    left: Counts  # what has no node
    weight: float  # what the nodes cost
    stock: Stock  # what remains of it
    cut_short: bool = False  # more could have been served


@dataclass(frozen=True, slots=True)
class _Filling:
    offer: Offer
    counts: Counts
    worth: float  # what its actions would cost, each on its part of the cheapest node for it
    weight: float  # what it does cost


class _Score(NamedTuple):
    """The lowest is best."""

    negated_served_in_order: int
    unserved_worth: float
    weight: float
    nodes: int


def cheapest(
    market: Market,
    stock: Stock,
    needs: Sequence[Need],
    counts: Sequence[int],
    outlook: Outlook | None = None,
    forecast: Sequence[Need] = (),
) -> Packing:
    """Pack `counts` of each need onto new nodes. If the limits do not allow all, earlier needs come first."""
    search = _Search(market, needs, Packing((), tuple(counts), 0.0, stock), outlook, forecast)
    search.run(hardest_first(needs), _best_value)
    if any(search.best.left) and search.best.nodes:
        search.run(range(len(needs)), _most_worth)
        search.run(range(len(needs)), _best_value)
    return search.best


def _best_value(filling: _Filling) -> float:
    return -filling.worth / (filling.weight + 1e-9)


def _most_worth(filling: _Filling) -> float:
    return -filling.worth


class _Search:
    def __init__(
        self,
        market: Market,
        needs: Sequence[Need],
        start: Packing,
        outlook: Outlook | None,
        forecast: Sequence[Need],
    ) -> None:
        self.needs = needs
        self.offers = [market.offers_for(need) for need in needs]
        self.worth = [_worth(market, need) for need in needs]
        self.outlook = outlook
        self.forecast = sorted(((need, _worth(market, need)) for need in forecast), key=lambda pair: -pair[1])
        self.start = start
        self.best = start
        self.best_score = self._score(start)

    def run(self, order: Sequence[int], preference: Callable[[_Filling], float]) -> None:
        """Try to beat `best`, with the needs in this order and fillings of lowest `preference` first."""
        self.order = order
        self.preference = preference
        self.budget = _BUDGET
        self.visited: dict[tuple[Counts, int], float] = {}  # the least weight at which each was reached
        self._extend(self.start, 0)

    def _score(self, packing: Packing) -> _Score:
        servable_left = (at for at, count in enumerate(packing.left) if count and self.offers[at])
        end = next(servable_left, len(packing.left)) + 1
        served_in_order = sum(self.start.left[:end]) - sum(packing.left[:end])
        unserved = sum(count * worth for count, worth in zip(packing.left, self.worth, strict=True))
        return _Score(-served_in_order, round(unserved, 9), round(packing.weight, 9), len(packing.nodes))

    def _extend(self, packing: Packing, depth: int) -> None:
        if not self.best_score.unserved_worth and packing.weight > self.best.weight:
            return
        reached = (packing.left, len(packing.nodes))
        if self.visited.get(reached, float("inf")) <= packing.weight:
            return
        self.visited[reached] = packing.weight
        cut_short = depth >= _MOST_PATTERNS
        fillings = [] if cut_short else self._fillings(packing)
        if not fillings:
            self._keep_if_best(packing, cut_short)
        for filling in sorted(fillings, key=self.preference):
            self._extend(_repeated(packing, filling), depth + 1)
            if self.budget <= 0:
                break

    def _keep_if_best(self, packing: Packing, cut_short: bool) -> None:
        score = self._score(packing)
        if score < self.best_score:
            self.best = replace(packing, cut_short=cut_short)
            self.best_score = score

    def _fillings(self, packing: Packing) -> list[_Filling]:
        """List the ways to fill one more node. All begin with the first need that can still be served."""
        waiting = [at for at in self.order if packing.left[at]]
        for position, first in enumerate(waiting):
            offers = [offer for offer in self.offers[first] if packing.stock.limit(offer) is None]
            if offers:
                rest = waiting[position:]
                mixes = (False, True) if self.budget > 0 and len(rest) > 1 else (False,)
                return [self._fill(offer, packing, rest, mixed) for offer in offers for mixed in mixes]
        return []

    def _fill(self, offer: Offer, packing: Packing, waiting: list[int], mixed: bool) -> _Filling:
        """Fill a node with as many as fit of each need in turn or, if `mixed`, with one of each in turn."""
        room = offer.hardware.empty()
        counts = [0] * len(self.needs)
        worth = 0.0
        while waiting:
            again = []
            for at in waiting:
                added = room.put(self.needs[at], 1 if mixed else packing.left[at])
                self.budget -= 1 + added
                counts[at] += added
                worth += added * self.worth[at]
                if mixed and added and counts[at] < packing.left[at]:
                    again.append(at)
            waiting = again
        return _Filling(offer, tuple(counts), worth, self._weight(offer, packing.stock, sum(counts), room))

    def _weight(self, offer: Offer, stock: Stock, actions: int, left: Room) -> float:
        """Estimate what a node with this many actions will cost.

        Where actions are short, that is its price, or nothing if it stands idle. Where they are long, an idle
        node is paid for only until it would have ended, a fuller node stays up for longer, and room that
        the forecast would fill is no waste.
        """
        outlook = self.outlook
        idle = stock.idle.get(offer.name)
        if outlook is None or not outlook.long or (idle and offer.type.min_workers):
            return 0.0 if idle else offer.weight
        later = sum(worth for need, worth in self.forecast if left.put(need))
        weight = (offer.weight - outlook.faith * min(later, offer.weight)) * outlook.stretch(actions)
        return weight / TOLERANCE if idle else weight


def _repeated(packing: Packing, filling: _Filling) -> Packing:
    """Use a filling over and over, but leave the last few nodes, where the choice matters, to the search."""
    offer = filling.offer
    stock = packing.stock.copy()
    weight = packing.weight
    times = 0
    possible = min(left // count for left, count in zip(packing.left, filling.counts, strict=True) if count)
    most = min(max(1, possible - 3), stock.idle.get(offer.name) or possible)
    while times < most and stock.limit(offer) is None:
        stock.take(offer)
        weight += filling.weight
        times += 1
    left = tuple(left - times * count for left, count in zip(packing.left, filling.counts, strict=True))
    return Packing(packing.nodes + ((offer, filling.counts),) * times, left, weight, stock)


def _worth(market: Market, need: Need) -> float:
    """Give the least that the need could cost, were the rest of its node put to use."""
    return min((_part_of_price(offer, need) for offer in market.offers_for(need)), default=0.0)


def _part_of_price(offer: Offer, need: Need) -> float:
    grant = offer.hardware.empty().fit(need) or ()
    return offer.weight * max(offer.hardware.share(need, total(grant)), 1e-3) + 1e-6
