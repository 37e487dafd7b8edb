"""The cheapest set of new nodes that holds some needs: a search with a budget, greedy once that is spent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rayfleet.planning.model import Need
from rayfleet.planning.needs import bulk
from rayfleet.planning.placement.room import Room, total
from rayfleet.planning.pricing.market import Market, Offer, Stock
from rayfleet.planning.pricing.outlook import TOLERANCE, Outlook

_BUDGET = 3000  # trials of a need in a node
_MOST_PATTERNS = 32  # different fillings in one plan; the rest is for the next call

Counts = tuple[int, ...]  # one for each need


@dataclass(frozen=True, slots=True)
class Plan:
    nodes: tuple[tuple[Offer, Counts], ...]
    left: Counts
    weight: float
    stock: Stock  # what remains of it
    cut_short: bool = False  # more could have been served


@dataclass(frozen=True, slots=True)
class _Filling:
    offer: Offer
    counts: Counts
    worth: float
    weight: float


def cheapest(
    market: Market,
    stock: Stock,
    needs: Sequence[Need],
    counts: Sequence[int],
    outlook: Outlook | None = None,
    forecast: Sequence[Need] = (),
) -> Plan:
    """Where the limits do not allow all of them, earlier needs are served first."""
    start = Plan((), tuple(counts), 0.0, stock)
    by_size = sorted(range(len(needs)), key=lambda at: bulk(needs[at]), reverse=True)
    search = _Search(market, needs, by_size, start, outlook, forecast)
    search.run(lambda one: -one.worth / (one.weight + 1e-9))
    if any(search.best.left) and search.best.nodes:
        search.order = range(len(needs))
        search.run(lambda one: -one.worth)
        search.run(lambda one: -one.worth / (one.weight + 1e-9))
    return search.best


class _Search:
    def __init__(
        self,
        market: Market,
        needs: Sequence[Need],
        order: Sequence[int],
        start: Plan,
        outlook: Outlook | None,
        forecast: Sequence[Need],
    ) -> None:
        self.outlook = outlook
        self.forecast = sorted(((need, _worth(market, need)) for need in forecast), key=lambda one: -one[1])
        self.needs, self.order, self.start, self.best = needs, order, start, start
        self.offers = [market.holding(need) for need in needs]
        self.worth = [_worth(market, need) for need in needs]
        self.best_score = self._score(start)

    def run(self, preference: Callable[[_Filling], float]) -> None:
        self.preference, self.budget = preference, _BUDGET
        self.visited: dict[tuple[Counts, int], float] = {}
        self._extend(self.start, 0)

    def _score(self, plan: Plan) -> tuple[int, float, float, int]:
        first_left = next((at for at, n in enumerate(plan.left) if n and self.offers[at]), len(plan.left))
        unserved = sum(n * worth for n, worth in zip(plan.left, self.worth, strict=True))
        ahead = sum(self.start.left[: first_left + 1]) - sum(plan.left[: first_left + 1])
        return -ahead, round(unserved, 9), round(plan.weight, 9), len(plan.nodes)

    def _extend(self, plan: Plan, depth: int) -> None:
        if not self.best_score[1] and plan.weight > self.best.weight:
            return
        if self.visited.get(state := (plan.left, len(plan.nodes)), float("inf")) <= plan.weight:
            return
        self.visited[state] = plan.weight
        fillings = self._fillings(plan) if depth < _MOST_PATTERNS else []
        if not fillings and (score := self._score(plan)) < self.best_score:
            self.best, self.best_score = replace(plan, cut_short=depth >= _MOST_PATTERNS), score
        for filling in sorted(fillings, key=self.preference):
            self._extend(_repeated(plan, filling), depth + 1)
            if self.budget <= 0:
                break

    def _fillings(self, plan: Plan) -> list[_Filling]:
        """The ways to fill one more node, all of which hold the first need that can still be served."""
        waiting = [at for at in self.order if plan.left[at]]
        for position, first in enumerate(waiting):
            if offers := [offer for offer in self.offers[first] if plan.stock.limit(offer) is None]:
                rest = waiting[position:]
                mixes = (False, True) if self.budget > 0 and len(rest) > 1 else (False,)
                return [self._fill(offer, plan, rest, mixed) for offer in offers for mixed in mixes]
        return []

    def _fill(self, offer: Offer, plan: Plan, waiting: list[int], mixed: bool) -> _Filling:
        """As many as fit of each need in turn or, if mixed, one of each in turn."""
        room, counts, worth = offer.hardware.empty(), [0] * len(self.needs), 0.0
        while waiting:
            again = []
            for at in waiting:
                put = room.put(self.needs[at], 1 if mixed else plan.left[at])
                self.budget -= 1 + put
                counts[at] += put
                worth += put * self.worth[at]
                if mixed and put and counts[at] < plan.left[at]:
                    again.append(at)
            waiting = again
        return _Filling(offer, tuple(counts), worth, self._weight(offer, plan.stock, sum(counts), room))

    def _weight(self, offer: Offer, stock: Stock, actions: int, left: Room) -> float:
        """An idle node is paid for, but only for the minutes until it would have ended."""
        outlook, idle = self.outlook, stock.idle.get(offer.name)
        if outlook is None or not outlook.long or (idle and offer.type.min_workers):
            return 0.0 if idle else offer.weight
        later = sum(worth for need, worth in self.forecast if left.put(need))
        weight = (offer.weight - outlook.faith * min(later, offer.weight)) * outlook.stretch(actions)
        return weight / TOLERANCE if idle else weight


def _repeated(plan: Plan, filling: _Filling) -> Plan:
    """Use a filling over and over, but leave the last few nodes, where the choice matters, to the search."""
    offer, stock, weight, times = filling.offer, plan.stock.copy(), plan.weight, 0
    possible = min(left // n for left, n in zip(plan.left, filling.counts, strict=True) if n)
    most = min(max(1, possible - 3), stock.idle.get(offer.name) or possible)
    while times < most and stock.limit(offer) is None:
        stock.take(offer)
        weight += filling.weight
        times += 1
    left = tuple(left - times * n for left, n in zip(plan.left, filling.counts, strict=True))
    return Plan(plan.nodes + ((offer, filling.counts),) * times, left, weight, stock)


def _worth(market: Market, need: Need) -> float:
    return min((_part_of_price(offer, need) for offer in market.holding(need)), default=0.0)


def _part_of_price(offer: Offer, need: Need) -> float:
    grant = offer.hardware.empty().fit(need) or ()
    return offer.weight * max(offer.hardware.share(need, total(grant)), 1e-3) + 1e-6
