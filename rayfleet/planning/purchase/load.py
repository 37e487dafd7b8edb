"""A node that is not here yet, and the requests that are meant to go on it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from rayfleet.planning.lanes import Lane
from rayfleet.planning.model import Claim, Need
from rayfleet.planning.needs import ANY_MODEL
from rayfleet.planning.placement.room import UNMEASURED, Room
from rayfleet.planning.pricing.market import Offer


class Item(NamedTuple):
    """One request of a lane. Equal items are counted, not listed."""

    lane: Lane
    need: Need


@dataclass(eq=False, slots=True)
class Load:
    offer: Offer
    room: Room  # what the items leave
    claim: Claim | None = None  # None while the node is only planned
    items: Counter[Item] = field(default_factory=Counter)

    def put(self, item: Item, most: int) -> int:
        """Add the item as often as it fits, up to `most` times. Returns how often."""
        added = self.room.put(item.need, most)
        if added:
            self.items[item] += added
        return added

    def copy(self) -> "Load":
        return Load(self.offer, self.room.copy(), self.claim, self.items.copy())

    @property
    def doubtful(self) -> bool:
        """Whether its type, which has not been measured, may yet prove too small for one of its items."""
        if self.offer.hardware is self.offer.sure:
            return False
        return any(self._may_not_suit(item.need) for item in self.items)

    def _may_not_suit(self, need: Need) -> bool:
        advertised = self.offer.hardware
        return bool(
            not self.offer.sure.suits(need)
            or (need.models and ANY_MODEL in advertised.models)
            or (need.gpu_mib and UNMEASURED in advertised.sizes)
            or (need.memory_mib and advertised.memory_mib == UNMEASURED)
        )
