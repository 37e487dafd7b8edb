"""Which nodes to claim for what is waiting, and which claims are no longer wanted."""

import heapq
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from rayfleet.planning.lanes import Lane
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.purchase.cover import Cover
from rayfleet.planning.purchase.load import Item, Load
from rayfleet.planning.state import State

_MOST_LANES = 1024  # in one call; what it leaves is taken up by the next


class Buyer:
    """Turns a Cover of the queue into claims.

    It starts from its last plan, since a new search might pack otherwise, and so rent or withdraw in vain.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._loads: list[Load] = []
        self._covered: list[Lane] = []
        self._settled_at: tuple[int, ...] = ()  # the versions of the state at which nothing was left to do
        self.counted_on: set[Host] = set()  # not to be given back, even if they are empty

    def lanes(self) -> list[Lane]:
        """List the lanes that a plan may be for."""
        return list(dict.fromkeys([*self._state.queue.front(), *self._state.kept, *self._covered]))

    def take_plan(self, other: "Buyer", copies: Mapping[Lane, Lane]) -> None:
        """Go on from the last plan of a buyer of whose lanes these are copies."""
        self._covered = [copies[lane] for lane in other._covered if lane in copies]
        for load in other._loads:
            items = {Item(copies[lane], need): n for (lane, need), n in load.items.items() if lane in copies}
            self._loads.append(replace(load, items=Counter(items)))

    def arrived(self, type: str) -> dict[Lane, int]:
        """Strike a node of this type from the plan, and count by lane the lone actions it was rented for."""
        load = next((load for load in self._loads if load.offer.name == type and load.items), None)
        if load is None:
            return {}
        self._loads.remove(load)
        if any(len(item.lane.needs) > 1 for item in load.items):
            return {}
        return {item.lane: count for item, count in load.items.items()}

    def decide(self) -> tuple[list[str], list[str]]:
        """Give the types to claim, and the ids of the claims to withdraw."""
        state = self._state
        versions = (state.ledger.version, state.queue.version, state.market.version)
        if versions == self._settled_at:
            return [], []
        cover = self._best_cover()
        self._loads = cover.used_loads()
        self.counted_on = cover.counted_on
        self._tell_lanes(cover)
        claim = self._to_claim()
        withdraw = self._to_withdraw()
        self._settled_at = () if claim or withdraw else versions
        return claim, withdraw

    def _best_cover(self) -> Cover:
        """Amend the last plan. If requests have left it, packing afresh may free a claim."""
        lanes = self._waiting()
        amended = Cover(self._state, self._loads, lanes)
        if amended.shrunk and len(amended.used_loads()) > 1:
            afresh = Cover(self._state, [], lanes)
            if afresh.better_than(amended):
                return afresh
        return amended

    def _waiting(self) -> list[Lane]:
        """List the lanes to rent for, the first first. One that preempts has its room already."""
        state = self._state
        lanes = (lane for lane in self.lanes() if lane.tickets and not state.is_preempting(lane))
        return heapq.nsmallest(
            _MOST_LANES, lanes, key=lambda lane: (-lane.priority, lane not in state.kept, state.rank(lane))
        )

    def _tell_lanes(self, cover: Cover) -> None:
        """Note on each lane how many of its tickets have a node coming, and of which types."""
        for lane in self._covered:
            lane.covered = 0
            lane.coming = ()
        self._covered = list(cover.covered)
        for lane, count in cover.covered.items():
            lane.covered = count
        for load in self._loads:
            for lane, _ in load.items:
                if load.offer.name not in lane.coming:
                    lane.coming += (load.offer.name,)

    def _to_claim(self) -> list[str]:
        """List the planned nodes that have no claim. Of a type that may be too small, one comes at a time."""
        coming = {load.offer.name for load in self._loads if load.claim or not load.doubtful}
        types = []
        for load in self._loads:
            if load.claim is None and (load.offer.name not in coming or not load.doubtful):
                coming.add(load.offer.name)
                types.append(load.offer.name)
        return types

    def _to_withdraw(self) -> list[str]:
        wanted = {load.claim.id for load in self._loads if load.claim}
        claims = self._state.market.claims
        return [id for id, claim in claims.items() if id not in wanted and claim.name is None]
