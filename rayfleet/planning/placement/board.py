"""The ready nodes as arrays, so that a policy weighs them all at once.

Each need's verdict on each node is remembered, and only the nodes that changed since that need was
last seen are weighed again. The time of a placement therefore hardly grows with the fleet.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rayfleet.planning.model import ALL_CARDS, Need
from rayfleet.planning.needs import model_matches
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.placement.room import Grant

Array = NDArray[Any]

_MOST_VERDICTS = 4_000_000  # needs times nodes: about 64 MiB
_MOST_NEEDS = 1024

# The planes of Board._cards, and those of Board._nodes.
_KIND, _FREE, _WHOLE_AT = range(3)
_MILLI_CPUS, _MEMORY, _RENT, _STAYING, _OPEN = range(5)


class Kind(NamedTuple):
    """Cards of one kind are interchangeable."""

    model: str
    mib: int


@dataclass(slots=True)
class View:
    """The nodes that a policy is to weigh, a row each. The first four arrays have a column for each card."""

    kind: Array  # an index into Board.kinds; 0 where there is no usable card
    free: Array
    whole: Array  # whether the card is untouched
    take: Array  # what the need would take of the card
    milli_cpus: Array
    memory_mib: Array
    rent: Array  # what giving the node back would save; 0 if it stays anyway
    staying: Array  # how firmly its actions keep it in use; 0 if it is empty


class Policy(Protocol):
    """Chooses among the cards and nodes that have room, by giving each a cost."""

    def observe(self, need: Need) -> None:
        """Note a request, placed or not."""

    def prepare(self, board: "Board") -> bool:
        """Get ready to weigh; true if earlier verdicts are out of date."""

    def card_costs(self, view: View, need: Need) -> Array:
        """Give a cost for each card. Within a node, those that cost least are taken."""

    def node_costs(self, view: View, need: Need, chosen: Array) -> Array:
        """Give a cost for each node, were its `chosen` cards taken. The node that costs least wins."""


@dataclass(slots=True)
class _Verdicts:
    """What the policy last said of each node for one need."""

    costs: Array  # infinite where it does not fit
    chosen: Array
    seen: int = -1  # the board's clock at the time


class Board:
    def __init__(self, policy: Policy, follows_data: bool = True) -> None:
        self.policy = policy
        self._follows_data = follows_data
        self.kinds: dict[Kind, int] = {Kind("", 0): 0}
        self._rows: dict[Host, int] = {}
        self._hosts: list[Host | None] = []
        self._spare: list[int] = []  # rows without a host
        self._stale: dict[Host, None] = {}
        self._clock = 0
        self._verdicts: OrderedDict[Need, _Verdicts] = OrderedDict()
        self._cards = np.zeros((3, 0, 1), np.int64)  # by plane, row and card
        self._nodes = np.zeros((5, 0))  # by plane and row
        self._changed = np.zeros(0, np.int64)  # the clock at each row's last change

    def blank(self) -> "Board":
        """Make a board without nodes, whose policy has learnt what this one's has."""
        board = Board(copy.copy(self.policy), self._follows_data)
        board.kinds = dict(self.kinds)
        return board

    def touch(self, host: Host) -> None:
        """Note that a host is new or has changed. Its row is written when it is next needed."""
        self._stale[host] = None

    def remove(self, host: Host) -> None:
        self._stale.pop(host, None)
        row = self._rows.pop(host, None)
        if row is not None:
            self._clock += 1
            self._hosts[row] = None
            self._changed[row] = self._clock
            self._cards[:, row] = 0
            self._nodes[:, row] = 0
            self._spare.append(row)

    def cards_by_kind(self) -> Array:
        return np.bincount(self._cards[_KIND].ravel(), minlength=len(self.kinds))

    def pick(self, need: Need) -> tuple[Host, Grant] | None:
        """Find where the policy puts the need, if it fits anywhere. Splitting it is the last resort."""
        self.catch_up()
        if not self._rows:
            return None
        self._prepare_policy()
        if only := self._without_a_choice(need):
            grant = only.room.fit(need) if only.open else None
            return None if grant is None else (only, grant)
        verdicts = self._verdicts_on(need)
        if need.data and self._follows_data:
            row = self._row_with_most_data(need, verdicts.costs)
        else:
            row = int(verdicts.costs.argmin())
        host = self._hosts[row]
        if host is None or not verdicts.costs[row] < np.inf:
            return self._pick_split(need) if need.split else None
        cards = verdicts.chosen[row].nonzero()[0].tolist()
        if need.whole:
            return host, tuple((at, host.room.free[at]) for at in cards)
        return host, tuple((at, need.gpu_mib or 0) for at in cards)

    def ranked(self, need: Need) -> Iterator[Host]:
        """Go through the nodes that have room for the unsplit need, the policy's best first."""
        self.catch_up()
        self._prepare_policy()
        costs = self._verdicts_on(need).costs
        rows = (costs < np.inf).nonzero()[0]
        return filter(None, (self._hosts[row] for row in rows[costs[rows].argsort(kind="stable")]))

    def _prepare_policy(self) -> None:
        if self.policy.prepare(self):
            self._verdicts.clear()

    def _without_a_choice(self, need: Need) -> Host | None:
        """Give the only node, if the need leaves no choice of cards on it. Weighing would be in vain."""
        if len(self._rows) > 1:
            return None
        (host,) = self._rows
        return host if need.gpus == 0 or len(host.room.free) <= 1 else None

    def _row_with_most_data(self, need: Need, costs: Array) -> int:
        """Of the nodes with room, take one that has least to fetch. The policy chooses among those."""

        def distance(row: int) -> tuple[int, float]:
            host = self._hosts[row]
            return -host.data_at_hand(need) if host else 0, costs[row]

        return min((costs < np.inf).nonzero()[0].tolist(), key=distance, default=0)

    def _pick_split(self, need: Need) -> tuple[Host, Grant] | None:
        """Find the node that takes the need on the fewest cards, and of those the fullest."""
        free = np.maximum(self._cards[_FREE], 0).sum(1)
        rows = ((free >= (need.gpu_mib or 0)) & (self._nodes[_OPEN] > 0)).nonzero()[0]
        fullest_first = rows[free[rows].argsort(kind="stable")]
        hosts = filter(None, (self._hosts[row] for row in fullest_first))
        fits = [(host, grant) for host in hosts if (grant := host.room.fit(need))]
        return min(fits, key=lambda fit: len(fit[1]), default=None)

    def _verdicts_on(self, need: Need) -> _Verdicts:
        """Bring the verdicts on the unsplit need up to date, by weighing the rows that have changed."""
        verdicts = self._remembered(replace(need, split=False) if need.split else need)
        if verdicts.seen < self._clock:
            rows = (self._changed > verdicts.seen).nonzero()[0]
            verdicts.seen = self._clock
            verdicts.costs[rows] = np.inf
            self._weigh(need, self._rows_to_weigh(need, rows), verdicts)
        return verdicts

    def _remembered(self, need: Need) -> _Verdicts:
        verdicts = self._verdicts.get(need)
        if verdicts is None:
            _, rows, width = self._cards.shape
            verdicts = _Verdicts(np.full(rows, np.inf), np.zeros((rows, width), bool))
            self._verdicts[need] = verdicts
            if len(self._verdicts) > min(_MOST_NEEDS, _MOST_VERDICTS // rows + 1):
                self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(need)
        return verdicts

    def _rows_to_weigh(self, need: Need, rows: Array) -> Array:
        """Keep the rows of open nodes that the need may use, and that have its CPUs, memory and disk."""
        cpus, memory, _, _, is_open = self._nodes.take(rows, 1)
        usable: Array = rows[(is_open > 0) & (cpus >= need.milli_cpus) & (memory >= need.memory_mib)]
        if need.node is not None or need.spot is not None or need.data:
            usable = usable[[_may_take(self._hosts[row], need) for row in usable]]
        return usable

    def _weigh(self, need: Need, rows: Array, verdicts: _Verdicts) -> None:
        """Ask the policy about those of the rows that have the cards. Mirrors `Room.fit`."""
        kind, free, whole_at = self._cards.take(rows, 1)
        allowed = self._allowed_cards(need, kind)
        whole = (free >= whole_at) & (kind > 0)
        fits = allowed & (free >= (need.gpu_mib or 1))
        if need.whole:
            fits &= whole
        if need.team:
            self._keep_apart(need, rows, fits)
        count = allowed.sum(1) if need.gpus == ALL_CARDS else np.full(len(rows), need.gpus)
        enough = fits.sum(1) >= count
        if need.gpus == ALL_CARDS or need.models:
            enough &= allowed.any(1)
        if not enough.any():
            return
        rows, fits, free, count = (array[enough] for array in (rows, fits, free, count))
        take = np.where(fits, free if need.whole else need.gpu_mib or 0, 0)
        view = View(kind[enough], free, whole[enough], take, *self._nodes[:_OPEN].take(rows, 1))
        chosen = self._choose_cards(view, need, fits, count)
        costs = self.policy.node_costs(view, need, chosen)
        if need.most_mib is not None:
            costs[(take * chosen).sum(1) > need.most_mib] = np.inf
        verdicts.costs[rows] = costs
        verdicts.chosen[rows] = chosen

    def _keep_apart(self, need: Need, rows: Array, fits: Array) -> None:
        for position, row in enumerate(rows):
            host = self._hosts[row]
            if host and host.room.teammates:
                fits[position, list(host.room.barred(need))] = False

    def _allowed_cards(self, need: Need, kind: Array) -> Array:
        allowed: Array = kind > 0
        if need.models:
            allowed &= np.array([model_matches(need.models, known.model) for known in self.kinds])[kind]
        return allowed

    def _choose_cards(self, view: View, need: Need, fits: Array, count: Array) -> Array:
        """Mark in each row the `count` cheapest of the cards that fit."""
        if need.gpus == 0:
            return np.zeros_like(fits)
        # Under a quota the smallest whole cards are the likeliest to be allowed.
        capped = need.most_mib is not None and need.whole
        costs = np.where(fits, view.free if capped else self.policy.card_costs(view, need), np.inf)
        chosen: Array
        if need.gpus == 1:
            chosen = np.arange(fits.shape[1]) == costs.argmin(1)[:, None]
        else:
            chosen = costs.argsort(1, kind="stable").argsort(1) < count[:, None]
        return chosen

    def catch_up(self) -> None:
        if self._stale:
            self._clock += 1
            for host in self._stale:
                self._write(host, self._row_for(host))
            self._stale.clear()

    def _row_for(self, host: Host) -> int:
        width = len(host.room.free)
        is_new = host not in self._rows
        if (is_new and not self._spare) or width > self._cards.shape[2]:
            self._grow(width)
        if is_new:
            self._rows[host] = self._spare.pop()
            self._hosts[self._rows[host]] = host
        return self._rows[host]

    def _write(self, host: Host, row: int) -> None:
        room = host.room
        kinds = [
            self.kinds.setdefault(Kind(model, mib), len(self.kinds)) if mib else 0
            for model, mib in zip(host.hardware.models, host.hardware.sizes, strict=True)
        ]
        free = [max(mib, 0) for mib in room.free]
        self._cards[:, row] = 0
        self._cards[:, row, : len(free)] = (kinds, free, room.whole_at)
        rent = host.rent if host.releasable else 0.0
        self._nodes[:, row] = (
            max(room.milli_cpus, 0),
            max(room.memory_mib, 0),
            rent,
            host.staying,
            host.open,
        )
        self._changed[row] = self._clock

    def _grow(self, width: int) -> None:
        """Make sure that there is a spare row, and a column for each of `width` cards."""
        rows = len(self._hosts)
        more = 0 if self._spare else max(8, rows // 4)
        wider = max(0, width - self._cards.shape[2])
        self._cards = np.pad(self._cards, ((0, 0), (0, more), (0, wider)))
        self._nodes = np.pad(self._nodes, ((0, 0), (0, more)))
        self._changed = np.pad(self._changed, (0, more))
        self._hosts += [None] * more
        self._spare += reversed(range(rows, rows + more))
        self._verdicts.clear()


def _may_take(host: Host | None, need: Need) -> bool:
    return host is not None and host.hardware.admits(need) and host.room.has_disk_for(need)
