"""What can be rented: the node types as far as they are known, and the limits on them.

A type is first known by what its cloud advertises, and by measurement once one of its nodes has reported.
"""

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

# What can forbid one more node: the cloud, the max_workers of its type or of the cluster, or max_hourly_cost.
Limit = Literal["shortage", "type", "workers", "unpriced", "dollars"]


@dataclass(frozen=True, eq=False, slots=True)
class Offer:
    """A node type, with the hardware that its nodes are expected to have."""

    type: NodeType
    hardware: Hardware
    sure: Hardware  # what it has even if the advertisement flatters it
    weight: float  # the price, or a stand-in that only ranks it; never shown

    @property
    def name(self) -> str:
        return self.type.name


@dataclass(slots=True)
class Stock:
    """What may still be claimed."""

    idle: dict[str, int]  # by type: already paid for
    launchable: dict[str, int]  # by type
    workers: int
    dollars: float  # an hour; infinite without a cap
    short: frozenset[str]  # the types that the cloud cannot launch

    def limit(self, offer: Offer) -> Limit | None:
        """Say what forbids one more node of this type, if anything."""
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
        if offer.type.price and offer.type.price > self.dollars + 1e-9:
            return "dollars"
        return None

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
        self.disks: dict[str, int] = {}  # by type: the MiB for data that its latest new node had
        self.claims: dict[str, Claim] = {}
        self.claimed: Counter[str] = Counter()  # by type, as are the next four
        self.idle: dict[str, int] = {}  # workers outside the fleet that could be claimed
        self.busy: dict[str, int] = {}  # workers outside the fleet that could not
        self.shortages: dict[str, str] = {}  # the cloud's reason
        self.streaks: dict[str, Streak] = {}
        self.version = 0  # rises with every change
        self._weights = _weights(self.catalog.values())
        self._survey()

    def for_trial(self) -> "Market":
        """Make a copy in which nodes can be claimed, and pauses can end."""
        twin = copy.copy(self)
        twin.claims = dict(self.claims)
        twin.claimed = self.claimed.copy()
        twin.streaks = {name: copy.copy(streak) for name, streak in self.streaks.items()}
        return twin

    def learn(self, name: str, capacity: Capacity) -> bool:
        """Take a type's measured capacity. Returns whether that was news."""
        if self.capacities.get(name) == capacity:
            return False
        self.capacities[name] = capacity
        self._survey()
        return True

    def learn_disk(self, name: str, mib: int) -> bool:
        """Take what a type's new node has for data. Returns whether that was news."""
        if self.disks.get(name) == mib:
            return False
        self.disks[name] = mib
        self._survey()
        return True

    def measure(self, node: Node, others: Iterable[Node]) -> bool:
        """Learn from a sound node, unless a larger one of its type is up. Returns whether that was news."""
        if known := self.capacities.get(node.type):
            learnt = (sum(known.card_mib), known.memory_mib)
            larger_is_up = (other.type == node.type and _size(other) > _size(node) for other in others)
            if learnt == _size(node) or (learnt > _size(node) and any(larger_is_up)):
                return False
        sizes = tuple(card.mib for card in node.cards)
        models = tuple(card.model for card in node.cards)
        return self.learn(node.type, Capacity(sizes, node.memory_mib, models, node.cpus))

    def note_arrival(self, node: Node, fault: str | None, now: float) -> None:
        """Begin or extend the type's streak of faulty nodes, or end it with a sound one."""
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
        """The market as it would be without faults, which never make a request impossible."""
        return self._sound or self

    def rent(self, name: str) -> float:
        """Give a type's price in units of the cheapest card on offer."""
        return self._weights.get(name, 0.0) / self._cheapest_card

    def takes_actions(self, node: Node) -> bool:
        """Say whether a node runs actions. The head does only if it has cards, or there are no workers."""
        return not node.head or bool(node.cards) or not self.offers

    def offers_for(self, need: Need) -> list[Offer]:
        """List the worker types that suit the need, cheapest first."""
        offers = self._offers_for.get(need)
        if offers is None:
            if len(self._offers_for) > _MOST_NEEDS_REMEMBERED:
                self._offers_for.clear()
            offers = [offer for offer in self.offers.values() if offer.hardware.suits(need)]
            self._offers_for[need] = offers
        return offers

    def least_mib(self, need: Need, offers: Iterable[Offer] | None = None) -> int:
        """Give the least GPU memory that the need can be granted on these types, or on any."""
        floor = (need.gpu_mib or 1) * abs(need.gpus)
        if not need.gpus or (need.gpus > 0 and not need.whole):
            return floor
        if offers is None:
            offers = filter(None, [*self.offers_for(need), self.head])
        grants = filter(None, (offer.sure.empty().fit(need) for offer in offers))
        # Nothing is known of a card that has not been measured, so it counts as the least that was asked.
        return min((floor if size >= UNMEASURED // 2 else size for size in map(total, grants)), default=floor)

    def stock(self, ready: Mapping[str, int], *, outsiders: bool = True) -> Stock:
        """Work out what may be claimed beside the `ready` workers, the claims and the workers outside.

        Without `outsiders`, the idle ones among the last are taken to be gone.
        """
        taken = Counter(ready) + self.claimed + Counter(self.busy)
        counts = taken + Counter(self.idle if outsiders else {})
        for kind in self.catalog.values():
            if not kind.head:  # Ray keeps these up, whether or not they are there yet
                counts[kind.name] = max(counts[kind.name], kind.min_workers)
        return self._stock(counts, dict(counts - taken))

    def whole_stock(self) -> Stock:
        """Work out what may be claimed when nothing else runs, and the cloud is short of nothing."""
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
        """Make the offers anew, after anything has been learnt of a type."""
        offers = sorted(map(self._offer, self.catalog.values()), key=lambda offer: offer.weight)
        self.offers = {offer.name: offer for offer in offers if self._for_rent(offer.type)}  # cheapest first
        head = next((offer for offer in offers if offer.type.head), None)
        self.head = head if head and (head.hardware.sizes or not self.offers) else None  # if it takes actions
        self._cheapest_card = _cheapest_card(list(self.offers.values()))
        self._offers_for: dict[Need, list[Offer]] = {}
        self.version += 1
        self._sound: Market | None = None
        self._doubt_faulty_types()

    def _for_rent(self, kind: NodeType) -> bool:
        return not kind.head and kind.claimable and min(kind.max_workers, self.max_workers) > 0

    def _doubt_faulty_types(self) -> None:
        doubted = {
            name: _doubt(self.offers[name], streak)
            for name, streak in self.streaks.items()
            if streak.repeated and name in self.offers
        }
        if doubted:
            self._sound = copy.copy(self)
            self._offers_for = {}
            self.offers = self.offers | doubted

    def _offer(self, kind: NodeType) -> Offer:
        def hardware(cpus: float, memory: int, sizes: Iterable[int], models: Iterable[str]) -> Hardware:
            disk = self.disks.get(kind.name, UNMEASURED)
            return Hardware(kind.name, kind.spot, milli(cpus), memory, tuple(sizes), tuple(models), (), disk)

        models = [_advertised_model(card) for card in kind.cards]
        if known := self.capacities.get(kind.name):
            names = known.models or (models + [""] * len(known.card_mib))[: len(known.card_mib)]
            measured = hardware(known.cpus or kind.cpus, known.memory_mib, known.card_mib, names)
            return Offer(kind, measured, measured, self._weights[kind.name])
        memory = kind.memory_mib or UNMEASURED
        sizes = [card.memory_mib or UNMEASURED for card in kind.cards]
        advertised = hardware(kind.cpus, memory, sizes, models)
        sure_sizes = [int(size * _SURE_FRACTION) for size in sizes]
        sure = hardware(kind.cpus, int(memory * _SURE_FRACTION), sure_sizes, models)
        return Offer(kind, advertised, advertised if kind.simulated else sure, self._weights[kind.name])


def _cheapest_card(offers: list[Offer]) -> float:
    """Give the least weight for one card or, where no type has any, for one node."""
    per_card = [offer.weight / len(offer.type.cards) for offer in offers if offer.type.cards]
    return min(per_card or [offer.weight for offer in offers], default=1.0)


def _size(node: Node) -> tuple[int, int]:
    return sum(card.mib for card in node.cards), node.memory_mib


def _doubt(offer: Offer, streak: Streak) -> Offer:
    """Cut an offer down to what its faulty nodes had.

    Once the pause is over all of it is on offer again, but is not sure, so that one node is tried first.
    """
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
    """Give each type the figure by which it is ranked: its price, or very nearly.

    A type with no price is taken to be as dear, for its size, as the dearest that has one.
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
