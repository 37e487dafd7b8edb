"""Which nodes to claim for what is pending, and which claims are no longer wanted."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rayfleet.planning.lanes import Lane
from rayfleet.planning.model import Claim, Need
from rayfleet.planning.needs import ANY_MODEL, bulk
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.placement.room import UNMEASURED, Room, seat
from rayfleet.planning.pricing.market import Offer, Stock
from rayfleet.planning.pricing.packing import cheapest
from rayfleet.planning.state import State, rationed

# One call's work is bounded; what it leaves is taken up by the next.
_MOST_LANES = 1024
_MOST_NEW_LANES = 64
_MOST_GROUPS = 32

Item = tuple[Lane, Need]


@dataclass(eq=False, slots=True)
class Load:
    """A node that is not here yet, and what is meant to go on it."""

    offer: Offer
    room: Room
    claim: Claim | None = None
    items: Counter[Item] = field(default_factory=Counter)

    def put(self, item: Item, most: int) -> int:
        if put := self.room.put(item[1], most):
            self.items[item] += put
        return put

    def copy(self) -> "Load":
        return Load(self.offer, self.room.copy(), self.claim, self.items.copy())

    @property
    def doubtful(self) -> bool:
        """Its type may yet prove too small for one of its needs."""
        hardware, sure = self.offer.hardware, self.offer.sure
        if hardware is sure:
            return False
        unknown_cards, unknown_memory = UNMEASURED in hardware.sizes, hardware.memory_mib == UNMEASURED
        return any(
            not sure.holds(need)
            or (need.models and ANY_MODEL in hardware.models)
            or (need.gpu_mib and unknown_cards)
            or (need.memory_mib and unknown_memory)
            for _, need in self.items
        )


class Buyer:
    """Keeps its last plan: a new search might not find the same packing, and rent or withdraw in vain."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._loads: list[Load] = []
        self._covered: list[Lane] = []
        self._planned: tuple[int, ...] = ()
        self.kept: set[Host] = set()  # empty, perhaps, but counted on

    def arrived(self, type: str) -> dict[Lane, int]:
        """The lone actions for which a node of this type was rented."""
        load = next((load for load in self._loads if load.offer.name == type and load.items), None)
        if load is None:
            return {}
        self._loads.remove(load)
        if any(len(lane.needs) > 1 for lane, _ in load.items):
            return {}
        return {lane: count for (lane, _), count in load.items.items()}

    def decide(self) -> tuple[list[str], list[str]]:
        """The types to claim, and the claims to withdraw."""
        state = self._state
        if (versions := (state.ledger.version, state.queue.version, state.market.version)) == self._planned:
            return [], []
        lanes = self._waiting()
        plan = _Plan(state, self._loads, lanes)
        if plan.shrunk and sum(bool(load.items) for load in plan.loads) > 1:
            afresh = _Plan(state, [], lanes)
            plan = afresh if afresh.better_than(plan) else plan
        self._loads, self.kept = [load for load in plan.loads if load.items], plan.kept
        self._note_cover(plan)
        wanted = {load.claim.id for load in self._loads if load.claim}
        withdraw = [
            id for id, claim in state.market.claims.items() if id not in wanted and claim.name is None
        ]
        claim = self._to_claim()
        self._planned = () if claim or withdraw else versions
        return claim, withdraw

    def _waiting(self) -> list[Lane]:
        state = self._state
        lanes = (
            lane
            for lane in dict.fromkeys([*state.queue.front(), *state.holds, *self._covered])
            if lane.tickets and not ((hold := state.holds.get(lane)) and hold.preempting)
        )
        return heapq.nsmallest(
            _MOST_LANES, lanes, key=lambda lane: (-lane.priority, lane not in state.holds, state.rank(lane))
        )

    def _note_cover(self, plan: "_Plan") -> None:
        for lane in self._covered:
            lane.covered, lane.coming = 0, ()
        self._covered = list(plan.covered)
        for lane, count in plan.covered.items():
            lane.covered = count
        for load in self._loads:
            for lane, _ in load.items:
                if load.offer.name not in lane.coming:
                    lane.coming += (load.offer.name,)

    def _to_claim(self) -> list[str]:
        """Of a type that may be too small, one node at a time, until one has been measured."""
        coming = {load.offer.name for load in self._loads if load.claim or not load.doubtful}
        types = []
        for load in self._loads:
            if load.claim is None and (load.offer.name not in coming or not load.doubtful):
                coming.add(load.offer.name)
                types.append(load.offer.name)
        return types


class _Plan:
    def __init__(self, state: State, earlier: list[Load], lanes: list[Lane]) -> None:
        self._state = state
        self._stock: Stock = state.stock()
        self._meant: defaultdict[Item, list[tuple[int, int]]] = defaultdict(list)  # load and count
        self._spent: Counter[str] = Counter()  # MiB of each project's quota
        self._rooms: dict[Host, Room] | None = None
        self._buying = True
        self.loads: list[Load] = []
        self.covered: Counter[Lane] = Counter()
        self.kept: set[Host] = set()
        self._recall(earlier)
        meant = sum(count for places in self._meant.values() for _, count in places)
        self._kept_in_place = 0
        for batch in self._batches(lanes):
            if len(batch[0].needs) > 1:
                self._cover_groups(batch[0])
            else:
                self._cover_singles(batch)
            hold = state.holds.get(batch[-1])
            if hold and hold.replacing and not self.covered[batch[-1]]:
                self._buying = False  # or others would take back what its drains have freed
        self.shrunk = self._kept_in_place < meant
        self._keep_those_with_strangers(lanes)

    def better_than(self, other: "_Plan") -> bool:
        def weight(plan: _Plan) -> float:
            return sum(load.offer.weight for load in plan.loads if load.items)

        no_new_nodes = all(load.claim for load in self.loads)
        return no_new_nodes and self.covered >= other.covered and weight(self) < weight(other) - 1e-9

    def _recall(self, earlier: list[Load]) -> None:
        market = self._state.market
        by_type = defaultdict(list)
        for load in reversed(earlier):
            by_type[load.offer.name].append(load)
        claims = [claim for claim in market.claims.values() if claim.type in market.offers]
        for claim in sorted(claims, key=lambda one: (one.name is None, market.offers[one.type].weight)):
            if claim.type in market.shortages and claim.name is None:
                continue
            offer = market.offers[claim.type]
            hardware = replace(offer.hardware, names=(claim.name,)) if claim.name else offer.hardware
            if by_type[claim.type]:
                for item, count in by_type[claim.type].pop().items.items():
                    self._meant[item].append((len(self.loads), count))
            self.loads.append(Load(offer, hardware.empty(), claim))

    def _batches(self, lanes: list[Lane]) -> Iterator[list[Lane]]:
        """Runs of lanes that are packed together. A group stands alone, as it is all or nothing."""
        market, batch = self._state.market, list[Lane]()
        known = {lane for lane, _ in self._meant}
        coming = {load.offer for load in self.loads}
        new = groups = 0
        barred = {
            offer for offer in market.offers.values() if offer not in coming and self._stock.limit(offer)
        }
        for lane in lanes:
            alone = len(lane.needs) > 1 or lane in self._state.holds
            if not alone and lane not in known:
                offers = market.holding(lane.needs[0])
                named = lane.needs[0].node is not None and not offers
                if not named and barred.issuperset(offers):
                    continue
                if self._state.exceeds_quota(lane):
                    continue
                if (new := new + 1) > _MOST_NEW_LANES:
                    continue
            if len(lane.needs) > 1 and lane not in known and (groups := groups + 1) > _MOST_GROUPS:
                continue
            if alone:
                yield from filter(None, (batch, [lane]))
                batch = []
            else:
                batch.append(lane)
        if batch:
            yield batch

    def _within_quota(self, lane: Lane) -> tuple[int, tuple[Need, ...]]:
        """How many of the lane's tickets its quota allows, and their needs, kept to that."""
        market, allowance = self._state.market, self._state.allowance(lane)
        if allowance is None or not any(need.gpus for need in lane.needs):
            return len(lane.tickets), lane.needs
        allowance -= self._spent[lane.project]
        coming = {load.offer for load in self.loads}
        least = [
            market.least_mib(
                need, [o for o in market.holding(need) if o in coming or not self._stock.limit(o)]
            )
            for need in lane.needs
        ]
        count = min(len(lane.tickets), allowance // sum(least))
        if count <= 0:
            return 0, lane.needs
        self._spent[lane.project] += count * sum(least)
        return count, rationed(lane.needs, least, allowance // count)

    def _cover_singles(self, lanes: list[Lane]) -> None:
        wanted: Counter[Item] = Counter()
        for lane in lanes:
            count, needs = self._within_quota(lane)
            wanted[lane, needs[0]] = count
        left = self._cover(+wanted)
        for item, count in (wanted - left).items():
            self.covered[item[0]] += count

    def _cover_groups(self, lane: Lane) -> None:
        if self._rooms is None:
            self._rooms = {host: host.room for host in self._state.open_hosts()}
        if hold := self._state.holds.get(lane):
            for host in self._state.held_hosts(hold):
                if host in self._rooms:
                    self._rooms[host] = host.room_without(hold.spots)
        count, needs = self._within_quota(lane)
        hosts = list(self._rooms)
        for _ in range(min(count, _MOST_GROUPS)):
            seats = seat(needs, list(self._rooms.values()))
            before = [load.copy() for load in self.loads], self._stock
            if self._cover(
                Counter((lane, need) for need, at in zip(needs, seats, strict=True) if at is None)
            ):
                self.loads, self._stock = before
                return
            self.covered[lane] += 1
            for need, found in zip(needs, seats, strict=True):
                if found:
                    host = hosts[found[0]]
                    self._rooms[host] = self._rooms[host].copy()
                    self._rooms[host].take(need, found[1])
                    self.kept.add(host)

    def _cover(self, wanted: Counter[Item]) -> Counter[Item]:
        """Put items where they were meant to go, then on any node that is coming, then on new ones."""
        left = wanted.copy()
        largest_first = sorted(left, key=lambda item: bulk(item[1]), reverse=True)
        for item in largest_first:
            for at, count in self._meant.get(item, ()):
                put = self.loads[at].put(item, min(count - self.loads[at].items[item], left[item]))
                left[item] -= put
                self._kept_in_place += put
        left = self._put_on_coming(left, choosy=self._buying)
        if left and self._buying:
            left = self._put_on_coming(self._put_on_new(left), choosy=False)
        return left

    def _put_on_coming(self, left: Counter[Item], choosy: bool) -> Counter[Item]:
        for item in sorted(+left, key=lambda item: (item[0].priority, bulk(item[1])), reverse=True):
            # Nodes that are wanted anyway come first, so that the others can be withdrawn.
            for load in sorted(self.loads, key=lambda load: not load.items):
                if choosy and self._unsuited(item, load):
                    continue
                left[item] -= load.put(item, left[item])
                if not left[item]:
                    break
        return +left

    def _unsuited(self, item: Item, load: Load) -> bool:
        if not self._state.outlook.long or (load.claim and load.claim.name) or load.room.fit(item[1]) is None:
            return False
        return self._state.too_dear(item[0], load.offer.name, load.items.total())

    def _forecast(self, pending: int) -> list[Need]:
        """What is likely to follow a few pending actions, and has no room yet."""
        if len(needs := self._state.outlook.forecast) < pending:
            return []
        rooms = [host.room for host in self._state.open_hosts()] + [load.room for load in self.loads]
        return [need for need, found in zip(needs, seat(needs, rooms), strict=True) if found is None]

    def _put_on_new(self, left: Counter[Item]) -> Counter[Item]:
        state, needs = self._state, [need for _, need in left]
        forecast = self._forecast(left.total())
        plan = cheapest(state.market, self._stock, needs, list(left.values()), state.outlook, forecast)
        self._stock = plan.stock
        for offer, counts in plan.nodes:
            self.loads.append(load := Load(offer, offer.hardware.empty()))
            load.items.update({item: count for item, count in zip(left, counts, strict=True) if count})
            for item in sorted(load.items, key=lambda item: bulk(item[1]), reverse=True):
                load.room.put(item[1], load.items[item])
        return +Counter(dict(zip(left, plan.left, strict=True)))

    def _keep_those_with_strangers(self, lanes: list[Lane]) -> None:
        """Where strangers alone keep an action off a node, giving it back would get us the same again."""
        for host in self._state.ledger.empty:
            if host.open and any(card.foreign_mib for card in host.node.cards):
                unserved = (lane for lane in lanes if not self.covered[lane] and not lane.over_quota)
                if any(host.hardware.holds(lane.needs[0]) for lane in unserved):
                    self.kept.add(host)
