"""The ready nodes as arrays, so that a policy weighs them all at once.

Each need's verdict on each node is remembered, and only the nodes that changed since that need was
last seen are weighed again. The time of a placement therefore hardly grows with the fleet.
"""

from collections import OrderedDict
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


class Kind(NamedTuple):
    model: str
    mib: int


@dataclass(slots=True)
class View:
    """Some nodes, a row each; the first four have a column for each card."""

    kind: Array  # an index into Board.kinds; 0 where there is no usable card
    free: Array
    whole: Array  # whether the card is untouched
    take: Array  # what the need would take of the card
    milli_cpus: Array
    memory_mib: Array
    rent: Array  # what giving the node back would save; 0 if it stays anyway
    staying: Array  # how firmly its actions keep it in use; 0 if it is empty


class Policy(Protocol):
    def observe(self, need: Need) -> None:
        """Note a request, placed or not."""

    def prepare(self, board: "Board") -> bool:
        """Get ready to weigh; true if earlier verdicts no longer hold."""

    def card_costs(self, view: View, need: Need) -> Array:
        """Within a node, the cards that cost least are taken."""

    def node_costs(self, view: View, need: Need, chosen: Array) -> Array:
        """The node that costs least is taken."""


@dataclass(slots=True)
class _Verdicts:
    costs: Array
    chosen: Array
    seen: int = -1


class Board:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.kinds: dict[Kind, int] = {Kind("", 0): 0}
        self._rows: dict[Host, int] = {}
        self._hosts: list[Host | None] = []
        self._spare: list[int] = []
        self._stale: dict[Host, None] = {}
        self._clock = 0
        self._verdicts: OrderedDict[Need, _Verdicts] = OrderedDict()
        self._cards = np.zeros((3, 0, 1), np.int64)  # kind, free, whole_at
        self._nodes = np.zeros((5, 0))  # milli_cpus, memory_mib, rent, staying, open
        self._changed = np.zeros(0, np.int64)

    def touch(self, host: Host) -> None:
        self._stale[host] = None

    def remove(self, host: Host) -> None:
        self._stale.pop(host, None)
        if (row := self._rows.pop(host, None)) is not None:
            self._clock += 1
            self._hosts[row], self._changed[row] = None, self._clock
            self._cards[:, row] = self._nodes[:, row] = 0
            self._spare.append(row)

    def cards_by_kind(self) -> Array:
        return np.bincount(self._cards[0].ravel(), minlength=len(self.kinds))

    def pick(self, need: Need) -> tuple[Host, Grant] | None:
        """Where the policy puts the need, if it fits anywhere."""
        self._catch_up()
        if not self._rows:
            return None
        if self.policy.prepare(self):
            self._verdicts.clear()
        verdicts = self._verdicts_on(need)
        row = int(verdicts.costs.argmin())
        if verdicts.costs[row] < np.inf and (host := self._hosts[row]):
            cards, free = verdicts.chosen[row].nonzero()[0].tolist(), host.room.free
            return host, tuple((at, free[at] if need.whole else need.gpu_mib or 0) for at in cards)
        return self._pick_split(need) if need.split else None

    def _pick_split(self, need: Need) -> tuple[Host, Grant] | None:
        free = np.maximum(self._cards[1], 0).sum(1)
        rows = ((free >= (need.gpu_mib or 0)) & (self._nodes[4] > 0)).nonzero()[0]
        hosts = [host for row in rows[free[rows].argsort(kind="stable")] if (host := self._hosts[row])]
        fits = [(host, grant) for host in hosts if (grant := host.room.fit(need))]
        return min(fits, key=lambda fit: len(fit[1]), default=None)

    def _verdicts_on(self, need: Need) -> _Verdicts:
        need = replace(need, split=False) if need.split else need
        if (verdicts := self._verdicts.get(need)) is None:
            shape = self._cards.shape[1:]
            verdicts = self._verdicts[need] = _Verdicts(np.full(shape[0], np.inf), np.zeros(shape, bool))
            if len(self._verdicts) > min(_MOST_NEEDS, _MOST_VERDICTS // shape[0] + 1):
                self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(need)
        if verdicts.seen < self._clock:
            rows = (self._changed > verdicts.seen).nonzero()[0]
            verdicts.seen = self._clock
            verdicts.costs[rows] = np.inf
            self._weigh(need, rows, verdicts)
        return verdicts

    def _weigh(self, need: Need, rows: Array, verdicts: _Verdicts) -> None:
        cpus, memory, _, _, is_open = self._nodes.take(rows, 1)
        rows = rows[(is_open > 0) & (cpus >= need.milli_cpus) & (memory >= need.memory_mib)]
        if need.node is not None or need.spot is not None:
            rows = rows[[bool((host := self._hosts[row]) and host.hardware.admits(need)) for row in rows]]
        kind, free, whole_at = self._cards.take(rows, 1)
        allowed = kind > 0
        if need.models:
            allowed &= np.array([model_matches(need.models, one.model) for one in self.kinds])[kind]
        whole = (free >= whole_at) & (kind > 0)
        fits = allowed & (free >= (need.gpu_mib or 1))
        if need.whole:
            fits &= whole
        count = allowed.sum(1) if need.gpus == ALL_CARDS else np.full(len(rows), need.gpus)
        keep = fits.sum(1) >= count
        if need.gpus == ALL_CARDS or need.models:
            keep &= allowed.any(1)
        if not keep.any():
            return
        rows, fits, free, count = rows[keep], fits[keep], free[keep], count[keep]
        take = np.where(fits, free if need.whole else need.gpu_mib or 0, 0)
        view = View(kind[keep], free, whole[keep], take, *self._nodes[:4].take(rows, 1))
        chosen = self._choose_cards(view, need, fits, count)
        costs = self.policy.node_costs(view, need, chosen)
        if need.most_mib is not None:
            costs[(take * chosen).sum(1) > need.most_mib] = np.inf
        verdicts.costs[rows], verdicts.chosen[rows] = costs, chosen

    def _choose_cards(self, view: View, need: Need, fits: Array, count: Array) -> Array:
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

    def _catch_up(self) -> None:
        if self._stale:
            self._clock += 1
        for host in self._stale:
            room, hardware, width = host.room, host.hardware, len(host.room.free)
            if (not self._spare and host not in self._rows) or width > self._cards.shape[2]:
                self._grow(width)
            if (row := self._rows.get(host)) is None:
                row = self._rows[host] = self._spare.pop()
                self._hosts[row] = host
            kinds = [
                self.kinds.setdefault(Kind(model, mib), len(self.kinds)) if mib else 0
                for model, mib in zip(hardware.models, hardware.sizes, strict=True)
            ]
            self._cards[:, row] = 0
            self._cards[:, row, :width] = kinds, [max(mib, 0) for mib in room.free], room.whole_at
            rent = host.rent if host.releasable else 0.0
            self._nodes[:, row] = (
                max(room.milli_cpus, 0),
                max(room.memory_mib, 0),
                rent,
                host.staying,
                host.open,
            )
            self._changed[row] = self._clock
        self._stale.clear()

    def _grow(self, width: int) -> None:
        rows = len(self._hosts)
        more = 0 if self._spare else max(8, rows // 4)
        self._cards = np.pad(self._cards, ((0, 0), (0, more), (0, max(0, width - self._cards.shape[2]))))
        self._nodes = np.pad(self._nodes, ((0, 0), (0, more)))
        self._changed = np.pad(self._changed, (0, more))
        self._hosts += [None] * more
        self._spare += reversed(range(rows, rows + more))
        self._verdicts.clear()
