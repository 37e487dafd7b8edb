"""A plan that gives waiting requests a place on nodes that are coming, and on new ones.

A ticket with such a place is *covered*. Lanes are covered in rank order, so that where the limits do not
allow nodes for all, the first get theirs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from rayfleet.planning.lanes import Lane
from rayfleet.planning.model import Need
from rayfleet.planning.needs import bulk
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.placement.room import Room, seat, unseated
from rayfleet.planning.pricing.market import Offer
from rayfleet.planning.pricing.packing import cheapest
from rayfleet.planning.purchase.load import Item, Load
from rayfleet.planning.state import State, rationed

# One plan's work is bounded; what it leaves is taken up by the next.
_MOST_NEW_LANES = 64
_MOST_GROUPS = 32


class Cover:
    """The plan for these lanes, which keeps what it can of the `earlier` one. It changes no state."""

    def __init__(self, state: State, earlier: list[Load], lanes: list[Lane]) -> None:
        self._state = state
        self._stock = state.stock()
        self._loads: list[Load] = []
        # Where the earlier plan had each item: the index of a load, and how many times.
        self._meant: defaultdict[Item, list[tuple[int, int]]] = defaultdict(list)
        self._left_in_place = 0  # how many of those are still there
        self._spent: Counter[str] = Counter()  # MiB of each project's quota
        self._ready_rooms: dict[Host, Room] | None = None  # what the covered groups leave on ready nodes
        self._buying = True
        self.covered: Counter[Lane] = Counter()  # tickets
        self.counted_on: set[Host] = set()  # ready nodes that the plan needs
        self._recall(earlier)
        for batch in self._batches(lanes):
            self._cover_batch(batch)
        self._count_on_those_with_strangers(lanes)

    @property
    def shrunk(self) -> bool:
        """Whether anything has left the place that the earlier plan gave it."""
        meant = sum(count for places in self._meant.values() for _, count in places)
        return self._left_in_place < meant

    def used_loads(self) -> list[Load]:
        return [load for load in self._loads if load.items]

    def better_than(self, other: "Cover") -> bool:
        """Say whether this covers as much for less, with no node that is not claimed yet."""
        no_new_nodes = all(load.claim for load in self._loads)
        return no_new_nodes and self.covered >= other.covered and self._weight() < other._weight() - 1e-9

    def _weight(self) -> float:
        return sum(load.offer.weight for load in self.used_loads())

    def _recall(self, earlier: list[Load]) -> None:
        """Begin with an empty load for each claim, and note what an earlier load of its type had on it."""
        market = self._state.market
        earlier_by_type = defaultdict(list)
        for load in reversed(earlier):
            earlier_by_type[load.offer.name].append(load)
        claims = [claim for claim in market.claims.values() if claim.type in market.offers]
        claims.sort(key=lambda claim: (claim.name is None, market.offers[claim.type].weight))
        for claim in claims:
            if claim.type in market.shortages and claim.name is None:
                continue
            offer = market.offers[claim.type]
            hardware = replace(offer.hardware, names=(claim.name,)) if claim.name else offer.hardware
            if earlier_by_type[claim.type]:
                for item, count in earlier_by_type[claim.type].pop().items.items():
                    self._meant[item].append((len(self._loads), count))
            self._loads.append(Load(offer, hardware.empty(), claim))

    def _batches(self, lanes: list[Lane]) -> Iterator[list[Lane]]:
        """Part the lanes into runs that are packed together.

        A group stands alone, as it is all or nothing, and so does a lane that has room kept for it.
        """
        batch: list[Lane] = []
        for lane in self._worth_planning(lanes):
            if len(lane.needs) == 1 and lane not in self._state.kept:
                batch.append(lane)
                continue
            if batch:
                yield batch
                batch = []
            yield [lane]
        if batch:
            yield batch

    def _worth_planning(self, lanes: list[Lane]) -> Iterator[Lane]:
        """Pass the lanes of the earlier plan, and a bounded number of new ones."""
        known = {item.lane for item in self._meant}
        barred = set(self._state.market.offers.values()) - set(self._obtainable_offers())
        new_groups = 0
        new_lanes = 0
        for lane in lanes:
            if lane in known:
                yield lane
            elif len(lane.needs) > 1:
                new_groups += 1
                if new_groups <= _MOST_GROUPS:
                    yield lane
            elif lane in self._state.kept:
                yield lane
            elif self._could_get_a_node(lane, barred):
                new_lanes += 1
                if new_lanes <= _MOST_NEW_LANES:
                    yield lane

    def _obtainable_offers(self) -> list[Offer]:
        """List the types of which a node is in the plan, or may still be claimed."""
        coming = {load.offer for load in self._loads}
        offers = self._state.market.offers.values()
        return [offer for offer in offers if offer in coming or not self._stock.limit(offer)]

    def _could_get_a_node(self, lane: Lane, barred: set[Offer]) -> bool:
        offers = self._state.market.offers_for(lane.needs[0])
        names_a_node = lane.needs[0].node is not None and not offers  # which may be among the claims
        if not names_a_node and barred.issuperset(offers):
            return False
        return not self._state.exceeds_quota(lane)

    def _cover_batch(self, batch: list[Lane]) -> None:
        if len(batch[0].needs) > 1:
            self._cover_groups(batch[0])
        else:
            self._cover_singles(batch)
        kept = self._state.kept.get(batch[-1])
        if kept and kept.replacing and not self.covered[batch[-1]]:
            self._buying = False  # or others would take back what its drains have freed

    def _spend_quota(self, lane: Lane) -> tuple[int, tuple[Need, ...]]:
        """Count the lane's tickets that its quota allows, and cap their needs to keep within it."""
        market = self._state.market
        allowance = self._state.allowance(lane)
        if allowance is None or not any(need.gpus for need in lane.needs):
            return len(lane.tickets), lane.needs
        allowance -= self._spent[lane.project]
        obtainable = set(self._obtainable_offers())
        least = [
            market.least_mib(need, obtainable.intersection(market.offers_for(need))) for need in lane.needs
        ]
        count = min(len(lane.tickets), allowance // sum(least))
        if count <= 0:
            return 0, lane.needs
        self._spent[lane.project] += count * sum(least)
        return count, rationed(lane.needs, least, allowance // count)

    def _cover_singles(self, lanes: list[Lane]) -> None:
        wanted: Counter[Item] = Counter()
        for lane in lanes:
            count, [need] = self._spend_quota(lane)
            if count:
                wanted[Item(lane, need)] = count
        left = self._put(wanted)
        for item, count in (wanted - left).items():
            self.covered[item.lane] += count

    def _cover_groups(self, lane: Lane) -> None:
        """Cover one group after another. Its members use ready nodes first, and the rest are rented for."""
        rooms = self._rooms_for(lane)
        count, needs = self._spend_quota(lane)
        for _ in range(min(count, _MOST_GROUPS)):
            if not self._cover_group(lane, needs, rooms):
                return
            self.covered[lane] += 1

    def _rooms_for(self, lane: Lane) -> dict[Host, Room]:
        """Give the room that is left on the ready nodes, with that which is kept for this lane."""
        state = self._state
        if self._ready_rooms is None:
            self._ready_rooms = {host: host.room for host in state.open_hosts()}
        if kept := state.kept.get(lane):
            for host in state.hosts_of(kept):
                if host in self._ready_rooms:
                    self._ready_rooms[host] = host.room_without(kept.promises)
        return self._ready_rooms

    def _cover_group(self, lane: Lane, needs: tuple[Need, ...], rooms: dict[Host, Room]) -> bool:
        """Cover all the members of one group, or leave the plan as it was and return False."""
        hosts = list(rooms)
        seats = list(zip(needs, seat(needs, list(rooms.values())), strict=True))
        loads_before = [load.copy() for load in self._loads]
        stock_before = self._stock
        if self._put(Counter(Item(lane, need) for need, found in seats if found is None)):
            self._loads = loads_before
            self._stock = stock_before
            return False
        for need, found in seats:
            if found:
                host = hosts[found.room]
                rooms[host] = rooms[host].copy()
                rooms[host].take(need, found.grant)
                self.counted_on.add(host)
        return True

    def _put(self, wanted: Counter[Item]) -> Counter[Item]:
        """Put items where they were meant to go, then on any coming node, then on new ones.

        Returns those that found no place.
        """
        left = wanted.copy()
        for item in sorted(left, key=lambda item: bulk(item.need), reverse=True):
            for at, count in self._meant.get(item, ()):
                load = self._loads[at]
                added = load.put(item, min(count - load.items[item], left[item]))
                left[item] -= added
                self._left_in_place += added
        left = self._put_on_coming(left, choosy=self._buying)
        if left and self._buying:
            left = self._put_on_new(left)
            left = self._put_on_coming(left, choosy=False)
        return left

    def _put_on_coming(self, left: Counter[Item], choosy: bool) -> Counter[Item]:
        """If `choosy`, an item passes over a node that is dearer for it than one of its own."""
        for item in sorted(+left, key=lambda item: (item.lane.priority, bulk(item.need)), reverse=True):
            # Nodes that are wanted anyway come first, so that the others can be withdrawn.
            for load in sorted(self._loads, key=lambda load: not load.items):
                if choosy and self._too_dear(item, load):
                    continue
                left[item] -= load.put(item, left[item])
                if not left[item]:
                    break
        return +left

    def _too_dear(self, item: Item, load: Load) -> bool:
        asked_for_by_name = load.claim and load.claim.name
        if not self._state.outlook.long or asked_for_by_name or load.room.fit(item.need) is None:
            return False
        return self._state.too_dear(item.lane, load.offer.name, load.items.total())

    def _put_on_new(self, left: Counter[Item]) -> Counter[Item]:
        state = self._state
        needs = [item.need for item in left]
        forecast = self._forecast(left.total())
        packing = cheapest(state.market, self._stock, needs, list(left.values()), state.outlook, forecast)
        self._stock = packing.stock
        for offer, counts in packing.nodes:
            load = Load(offer, offer.hardware.empty())
            load.items.update({item: count for item, count in zip(left, counts, strict=True) if count})
            for item in sorted(load.items, key=lambda item: bulk(item.need), reverse=True):
                load.room.put(item.need, load.items[item])
            self._loads.append(load)
        return +Counter(dict(zip(left, packing.left, strict=True)))

    def _forecast(self, pending: int) -> list[Need]:
        """List the needs that are likely to follow a few pending actions, and have no room yet."""
        needs = self._state.outlook.forecast
        if len(needs) < pending:
            return []
        ready = [host.room for host in self._state.open_hosts()]
        coming = [load.room for load in self._loads]
        return unseated(needs, ready + coming)

    def _count_on_those_with_strangers(self, lanes: list[Lane]) -> None:
        """Keep an empty node on which processes outside the fleet are all that stands in a lane's way.

        Giving it back would only get the same machine again.
        """
        for host in self._state.ledger.empty:
            if host.open and any(card.foreign_mib for card in host.node.cards):
                unserved = (lane for lane in lanes if not self.covered[lane] and not lane.over_quota)
                if host.hardware.suits_any(lane.needs[0] for lane in unserved):
                    self.counted_on.add(host)
