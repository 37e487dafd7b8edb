"""What can be rented: the node types as far as they are known, and the limits on them."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rayfleet.planning.model import Capacity, Claim, Need, Node
from rayfleet.planning.needs import ANY_MODEL, milli
from rayfleet.planning.placement.room import UNMEASURED, Hardware, total
from rayfleet.planning.pricing.faults import Streak
from rayfleet.protocol.catalog import CardOffer, NodeType

# What is surely there of an advertised size: a "16 GiB" T4 has 15, and the system takes some memory.
_SURE_FRACTION = 0.85
_MOST_NEEDS_REMEMBERED = 8192

Limit = Literal["shortage", "type", "workers", "unpriced", "dollars"]


@dataclass(frozen=True, eq=False, slots=True)
class Offer:
    type: NodeType
    hardware: Hardware
    sure: Hardware  # what it holds even if the advertisement flatters it
    weight: float  # the price, or a stand-in that only ranks it; never shown

    @property
    def name(self) -> str:
        return self.type.name


@dataclass(slots=True)
class Stock:
    """What may still be claimed."""

    idle: dict[str, int]  # by type: already paid for
    launchable: dict[str, int]
    workers: int
    dollars: float  # an hour; infinite without a cap
    short: frozenset[str]

    def limit(self, offer: Offer) -> Limit | None:
        """What forbids one more node of this type."""
        if self.idle.get(offer.name):
            return None
        if self.launchable[offer.name] <= 0:
            return "type"
        if offer.name in self.short:
            return "shortage"
        if self.dollars < math.inf and offer.type.price is None:
            return "unpriced"
        if self.workers <= 0:
            return "workers"
        return "dollars" if offer.type.price and offer.type.price > self.dollars + 1e-9 else None

    def take(self, offer: Offer) -> None:
        if self.idle.get(offer.name):
            self.idle[offer.name] -= 1
            return
        self.launchable[offer.name] -= 1
        self.workers -= 1
        self.dollars -= offer.type.price or 0.0

    def copy(self) -> "Stock":
        return Stock(dict(self.idle), dict(self.launchable), self.workers, self.dollars, self.short)


class Market:
    def __init__(
        self, catalog: Mapping[str, NodeType], max_workers: int, max_hourly_cost: float | None
    ) -> None:
        self.catalog = dict(catalog)
        self.max_workers = max_workers
        self.max_hourly_cost = max_hourly_cost
        self.capacities: dict[str, Capacity] = {}
        self.claims: dict[str, Claim] = {}
        self.claimed: Counter[str] = Counter()
        self.idle: dict[str, int] = {}
        self.busy: dict[str, int] = {}
        self.shortages: dict[str, str] = {}
        self.streaks: dict[str, Streak] = {}
        self.version = 0
        self._weights = _weights(self.catalog.values())
        self._survey()

    def learn(self, name: str, capacity: Capacity) -> bool:
        """True if that was news."""
        if self.capacities.get(name) == capacity:
            return False
        self.capacities[name] = capacity
        self._survey()
        return True

    def measure(self, node: Node, others: Iterable[Node]) -> bool:
        """Learn from a sound node, unless a larger one of its type is up."""
        cards, known = node.cards, self.capacities.get(node.type)
        sizes = tuple(card.mib for card in cards)
        if known and (learnt := (sum(known.card_mib), known.memory_mib)) >= _size(node):
            larger = (one for one in others if one.type == node.type and _size(one) > _size(node))
            if learnt == _size(node) or any(larger):
                return False
        models = tuple(card.model for card in cards)
        return self.learn(node.type, Capacity(sizes, node.memory_mib, models, node.cpus))

    def note_arrival(self, node: Node, fault: str | None, now: float) -> None:
        if fault is None:
            if self.streaks.pop(node.type, None):
                self._survey()
        elif streak := self.streaks.get(node.type):
            streak.extend(node, fault, now)
            self._survey()
        else:
            self.streaks[node.type] = Streak(node, fault)

    def end_pauses(self, now: float) -> None:
        for streak in self.streaks.values():
            if streak.paused_until is not None and now >= streak.paused_until:
                streak.paused_until = None
                self._survey()

    @property
    def sound(self) -> "Market":
        """The offers as they would be without faults, which never make a request impossible."""
        return self._sound or self

    def rent(self, name: str) -> float:
        return self._weights.get(name, 0.0) / self._cheapest_card

    def takes_actions(self, node: Node) -> bool:
        return not node.head or bool(node.cards) or not self.offers

    def holding(self, need: Need) -> list[Offer]:
        """The worker types that hold the need, cheapest first."""
        if (offers := self._holding.get(need)) is None:
            if len(self._holding) > _MOST_NEEDS_REMEMBERED:
                self._holding.clear()
            offers = self._holding[need] = [one for one in self.offers.values() if one.hardware.holds(need)]
        return offers

    def least_mib(self, need: Need, offers: Iterable[Offer] | None = None) -> int:
        """The least GPU memory that the need can be granted on these types, or on any."""
        floor = (need.gpu_mib or 1) * abs(need.gpus)
        if not need.gpus or (need.gpus > 0 and not need.whole):
            return floor
        among = [*self.holding(need), *filter(None, [self.head])] if offers is None else offers
        sizes = [total(grant) for offer in among if (grant := offer.sure.empty().fit(need))]
        return min((floor if size >= UNMEASURED // 2 else size for size in sizes), default=floor)

    def stock(self, ready: Mapping[str, int], *, outsiders: bool = True) -> Stock:
        """What may be claimed besides the ready workers, the claims and, unless left out, idle outsiders."""
        counts = Counter(ready) + self.claimed + Counter(self.busy) + Counter(self.idle if outsiders else {})
        for kind in self.catalog.values():
            if not kind.head:  # Ray keeps these up, whether or not they are there yet
                counts[kind.name] = max(counts[kind.name], kind.min_workers)
        taken = Counter(ready) + self.claimed + Counter(self.busy)
        return self._stock(counts, dict(counts - taken))

    def whole_stock(self) -> Stock:
        """What may be claimed when nothing else runs."""
        floor = Counter({kind.name: kind.min_workers for kind in self.catalog.values() if not kind.head})
        stock = self._stock(floor, dict(floor))
        stock.short = frozenset()
        return stock

    def _stock(self, counts: Counter[str], idle: dict[str, int]) -> Stock:
        spent = sum((kind.price or 0.0) * (counts[name] + kind.head) for name, kind in self.catalog.items())
        return Stock(
            # A node that ought to be there, but cannot be launched, is not to be had.
            idle={name: self.idle.get(name, 0) if name in self.shortages else n for name, n in idle.items()},
            launchable={name: offer.type.max_workers - counts[name] for name, offer in self.offers.items()},
            workers=self.max_workers - counts.total(),
            dollars=math.inf if self.max_hourly_cost is None else self.max_hourly_cost - spent,
            short=frozenset(self.shortages),
        )

    def _survey(self) -> None:
        offers = sorted((self._offer(kind) for kind in self.catalog.values()), key=lambda one: one.weight)
        self.offers = {
            offer.name: offer
            for offer in offers
            if not offer.type.head
            and offer.type.claimable
            and min(offer.type.max_workers, self.max_workers) > 0
        }
        head = next((offer for offer in offers if offer.type.head), None)
        self.head = head if head and (head.hardware.sizes or not self.offers) else None
        per_card = [one.weight / len(one.type.cards) for one in self.offers.values() if one.type.cards]
        self._cheapest_card = min(per_card or [one.weight for one in self.offers.values()], default=1.0)
        self._holding: dict[Need, list[Offer]] = {}
        self.version += 1
        self._sound: Market | None = None
        if doubted := {
            name: one for name, one in self.streaks.items() if one.repeated and name in self.offers
        }:
            self._sound, self._holding = copy.copy(self), {}
            self.offers = self.offers | {
                name: _doubt(self.offers[name], one) for name, one in doubted.items()
            }

    def _offer(self, kind: NodeType) -> Offer:
        def hardware(cpus: float, memory: int, sizes: Iterable[int], models: Iterable[str]) -> Hardware:
            return Hardware(kind.name, kind.spot, milli(cpus), memory, tuple(sizes), tuple(models))

        models = [_advertised_model(card) for card in kind.cards]
        if known := self.capacities.get(kind.name):
            names = known.models or (models + [""] * len(known.card_mib))[: len(known.card_mib)]
            measured = hardware(known.cpus or kind.cpus, known.memory_mib, known.card_mib, names)
            return Offer(kind, measured, measured, self._weights[kind.name])
        memory, sizes = kind.memory_mib or UNMEASURED, [card.memory_mib or UNMEASURED for card in kind.cards]
        advertised = hardware(kind.cpus, memory, sizes, models)
        sure = hardware(
            kind.cpus, int(memory * _SURE_FRACTION), (int(s * _SURE_FRACTION) for s in sizes), models
        )
        return Offer(kind, advertised, advertised if kind.simulated else sure, self._weights[kind.name])


def _size(node: Node) -> tuple[int, int]:
    return sum(card.mib for card in node.cards), node.memory_mib


def _doubt(offer: Offer, streak: Streak) -> Offer:
    """Once the pause is over the whole of it is on offer again, but is not sure, so one node is tried."""
    cards = streak.node.cards
    sizes = tuple(0 if card.unusable else max(card.mib, 0) for card in cards)
    seen = replace(
        offer.hardware,
        memory_mib=streak.node.memory_mib,
        sizes=sizes,
        models=tuple(card.model for card in cards),
    )
    return replace(offer, hardware=offer.hardware if streak.paused_until is None else seen, sure=seen)


def _advertised_model(card: CardOffer) -> str:
    if card.model in ("", "unknown"):
        return ANY_MODEL
    # The driver's name for a card often has its size in it, where the cloud's has not.
    return f"{card.model} ({round(card.memory_mib / 1024)}GB)" if card.memory_mib else card.model


def _weights(types: Iterable[NodeType]) -> dict[str, float]:
    """A type with no price is taken to be as dear, for its size, as the dearest that has one.

    At the same price several small nodes beat a large one, as they can be given back one by one.
    """
    sizes = {
        kind: 0.01 + kind.cpus / 20 + sum((card.memory_mib or 16384) / 16384 for card in kind.cards)
        for kind in types
    }
    rate = max((kind.price / size for kind, size in sizes.items() if kind.price), default=1.0)
    return {
        kind.name: (rate * size * 1.01 if kind.price is None else kind.price) + 1e-6 * size**1.2
        for kind, size in sizes.items()
    }
