"""The default policy: put an action where it least lowers what the fleet can still be expected to fit.

The policy learns from the requests that it has seen. A card's leftover is worth what slices like those would
fill of it. A node is worth its cards, less those that would lack CPUs or memory, and a little more while it
has room for a request of many cards. A placement costs the worth that it destroys beyond what it takes.
All worth is counted in cards of the fleet's mean size.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rayfleet.planning.model import Need
from rayfleet.planning.needs import model_matches
from rayfleet.planning.placement.board import Array, Board, Kind, View
from rayfleet.planning.placement.policies import reluctance

_FIRST_LESSON = 16  # requests; the next comes whenever they have doubled
_REMEMBERED = 8192
_FILLING_SLICES = 32  # how many more slices a leftover can choose from
_MOST_SIZES = 64
_FINEST_STEP_MIB = 16
_MOST_STEPS = 2048
_STARVED_LOSS = 0.7  # of a card's worth, when the node has no CPUs or memory to go with it
_MANY_CARDS_BONUS = 0.035
_EMPTIER_BONUS = 0.002


class _ManyCards(NamedTuple):
    """The usual request for this many whole cards, and what room for one adds to a node's worth."""

    cards: int
    bonus: float
    milli_cpus: float
    memory_mib: float


class LeastWaste:
    def __init__(self) -> None:
        self._history: deque[Need] = deque(maxlen=_REMEMBERED)
        self._seen = 0
        self._next_lesson = _FIRST_LESSON
        self._sizes = np.zeros(0)  # the worth of an untouched card, by kind
        self._unit = 1.0  # MiB of the mean card
        self._step = _FINEST_STEP_MIB
        self._leftovers = np.zeros((0, 0))  # the worth of a leftover, by kind and free steps
        self._cpu_shortfall = _shortfall({})
        self._memory_shortfall = _shortfall({})
        self._many: list[_ManyCards] = []

    def __copy__(self) -> "LeastWaste":
        twin = LeastWaste.__new__(LeastWaste)
        vars(twin).update(vars(self), _history=self._history.copy())
        return twin

    def observe(self, need: Need) -> None:
        self._seen += 1
        if need.gpus > 0:
            self._history.append(need)

    def prepare(self, board: Board) -> bool:
        if self._seen < self._next_lesson and len(board.kinds) == len(self._sizes):
            return False
        self._next_lesson = max(_FIRST_LESSON, self._seen + min(self._seen, _REMEMBERED))
        self._learn(list(board.kinds), board.cards_by_kind())
        return True

    def card_costs(self, view: View, need: Need) -> Array:
        drop = self._worth(view.kind, view.free, view.whole) - self._worth(view.kind, view.free - view.take)
        costs: Array = drop - view.take / self._unit + 1e-12 * view.free
        return costs

    def node_costs(self, view: View, need: Need, chosen: Array) -> Array:
        taken = view.take * chosen
        whole = view.whole & ~chosen
        cards_before = self._worth(view.kind, view.free, view.whole).sum(1)
        cards_after = self._worth(view.kind, view.free - taken, whole).sum(1)
        before = self._node_worth(cards_before, view.whole, view.milli_cpus, view.memory_mib)
        after = self._node_worth(
            cards_after, whole, view.milli_cpus - need.milli_cpus, view.memory_mib - need.memory_mib
        )
        drop = before - after - taken.sum(1) / self._unit
        # Among nodes that stay anyway the emptier is better; among rented ones, the fuller.
        costs: Array = drop + np.where(view.rent > 0, reluctance(view), -_EMPTIER_BONUS * cards_before)
        return costs

    def _worth(self, kind: Array, free: Array, whole: Array | None = None) -> Array:
        """Give the worth of each card: all of its size if it is `whole`, else that of its leftover."""
        worth: Array = self._leftovers[kind, free // self._step]
        return worth if whole is None else np.where(whole, self._sizes[kind], worth)

    def _node_worth(self, cards: Array, whole: Array, milli_cpus: Array, memory_mib: Array) -> Array:
        """Give the worth of each node, from that of its `cards` together."""
        divisor = np.maximum(cards, 1e-9)
        shortfall = np.maximum(
            np.interp(milli_cpus / divisor, *self._cpu_shortfall),
            np.interp(memory_mib / divisor, *self._memory_shortfall),
        )
        worth: Array = cards * (1 - _STARVED_LOSS * shortfall)
        untouched = whole.sum(1)
        for many in self._many:
            fits = (
                (untouched >= many.cards) & (milli_cpus >= many.milli_cpus) & (memory_mib >= many.memory_mib)
            )
            worth += many.bonus * fits
        return worth

    def _learn(self, kinds: list[Kind], cards: Array) -> None:
        """Work out every worth anew, from the history and the number of `cards` of each kind."""
        mib = np.array([kind.mib for kind in kinds])
        capacity = mib * np.maximum(cards, 1e-6)  # a kind that has left may come back
        self._unit = 1.0
        if mib.any():
            usable_cards = np.maximum(cards[1:], 1e-6).sum()
            self._unit = max(float(capacity.sum() / usable_cards), 1.0)
        self._sizes = mib / self._unit
        self._step = max(_FINEST_STEP_MIB, math.ceil(int(mib.max()) / _MOST_STEPS))
        needs = Counter(self._history)
        self._leftovers = np.zeros((len(kinds), mib.max() // self._step + 1))
        for row, slices in enumerate(_slices_by_kind(needs, kinds, capacity)):
            steps = kinds[row].mib // self._step
            self._leftovers[row, : steps + 1] = _fillings(slices, steps, self._step) / self._unit
        self._learn_appetites(needs)

    def _learn_appetites(self, needs: Counter[Need]) -> None:
        """Learn how many CPUs and how much memory go with a card, and what requests of many cards take."""
        cpus: defaultdict[float, float] = defaultdict(float)  # volume by amount asked for a card
        memory: defaultdict[float, float] = defaultdict(float)
        many: defaultdict[int, Array] = defaultdict(lambda: np.zeros(4))
        for need, times in needs.items():
            cards = need.gpus * (need.gpu_mib / self._unit if need.gpu_mib else 1.0)
            cpus[need.milli_cpus / cards] += times * cards
            memory[need.memory_mib / cards] += times * cards
            if need.gpus > 1 and need.whole:
                many[need.gpus] += times * np.array([1, cards, need.milli_cpus, need.memory_mib])
        self._cpu_shortfall = _shortfall(cpus)
        self._memory_shortfall = _shortfall(memory)
        volume = sum(cpus.values())
        self._many = [
            _ManyCards(count, _MANY_CARDS_BONUS * count * (cards / volume) ** 0.5, milli / times, mib / times)
            for count, (times, cards, milli, mib) in many.items()
        ]


def _slices_by_kind(needs: Counter[Need], kinds: list[Kind], capacity: Array) -> list[dict[int, float]]:
    """Count how often each kind of card is asked for each slice. A request spreads over all that suit it."""
    asked: defaultdict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
    for need, times in needs.items():
        if need.gpu_mib:
            asked[need.models][need.gpu_mib] += times * need.gpus
    slices: list[dict[int, float]] = [defaultdict(float) for _ in kinds]
    mib = np.array([kind.mib for kind in kinds])
    for models, sizes in asked.items():
        matching = capacity * [model_matches(models, kind.model) for kind in kinds]
        usable = matching * (mib >= np.array(list(sizes))[:, None])
        spread = usable / np.maximum(usable.sum(1, keepdims=True), 1e-12)
        for (size, times), parts in zip(sizes.items(), spread.tolist(), strict=True):
            for row, part in enumerate(parts):
                if part:
                    slices[row][size] += times * part
    return slices


def _fillings(slices: Mapping[int, float], steps: int, step: int) -> Array:
    """Give the MiB that a leftover of each number of steps can expect to have filled.

    It is offered _FILLING_SLICES slices, drawn as often as they were asked for, and may refuse any of them.
    """
    worth = np.zeros(steps + 1)
    if not slices:
        return worth
    grain = max(1, steps // (2 * _MOST_SIZES)) if len(slices) > _MOST_SIZES else 1
    rounded: defaultdict[int, float] = defaultdict(float)
    for mib, weight in slices.items():
        rounded[math.ceil(mib / (step * grain)) * grain] += weight
    sizes = np.array(list(rounded))[:, None]
    chance = np.array(list(rounded.values())) / sum(rounded.values())
    rest = np.arange(steps + 1) - sizes
    gain = np.where(rest >= 0, sizes * step, -np.inf)
    rest = np.maximum(rest, 0)
    for _ in range(_FILLING_SLICES):
        worth = (chance[:, None] * np.maximum(worth, gain + worth[rest])).sum(0)
    return worth


def _shortfall(volumes: Mapping[float, float]) -> tuple[Array, Array]:
    """Give the points of a curve from what a node has for each card to the mean fraction that is lacking."""
    wanted = np.array(sorted(amount for amount in volumes if amount > 0))
    if not len(wanted):
        return np.zeros(1), np.zeros(1)
    weights = np.array([volumes[amount] for amount in wanted]) / sum(volumes.values())
    # At each amount, the sum over all larger ones of weight * (1 - amount / larger).
    above = weights[::-1].cumsum()[::-1]
    slope = (weights / wanted)[::-1].cumsum()[::-1]
    return np.append(0.0, wanted), np.append(above[0], above - wanted * slope)
