"""The one object that the scheduler and `simulate` talk to."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

from rayfleet.errors import ActionTooLarge
from rayfleet.planning.lanes import FRONT
from rayfleet.planning.model import Capacity, Claim, Need, Node, Purchase, Request, Round, Slice, Waiting
from rayfleet.planning.placement.ledger import Booking, Host
from rayfleet.planning.pricing.faults import fault_of
from rayfleet.planning.purchase.claims import Buyer
from rayfleet.planning.purchase.shrink import Shrinker
from rayfleet.planning.queue import admission, explain
from rayfleet.planning.queue.dispatch import Dispatcher
from rayfleet.planning.queue.starvation import PATIENCE
from rayfleet.planning.state import Hold, State
from rayfleet.protocol.catalog import NodeType
from rayfleet.specs.settings import FleetSettings


class Planner:
    """Holds the queue and the ledger in memory, and decides. Not thread-safe.

    After a restart: `learn`, `set_node`, `restore`, `add_claim`, `enqueue`, in that order.
    Removing what is unknown does nothing.
    """

    def __init__(self, catalog: Mapping[str, NodeType], max_workers: int, settings: FleetSettings) -> None:
        self._state = State(catalog, max_workers, settings)
        self._dispatcher = Dispatcher(self._state)
        self._buyer = Buyer(self._state)
        self._shrinker = Shrinker(self._state)
        self._removed: set[str] = set()  # nodes, since `impossible` was last asked

    def check(self, *requests: Request) -> None:
        """Raise ActionTooLarge if this request, or these as a group, could never start."""
        needs = [self._state.under_policy(request.need) for request in requests]
        if problem := admission.refusal(self._state, needs, requests[0].project):
            raise ActionTooLarge(problem)

    def enqueue(self, *requests: Request) -> None:
        """Queue one request, or several that start together or not at all.

        A group has the project of its first member and the priority of its highest.
        """
        state = self._state
        for request in requests:
            if request.id in state.ledger.bookings or state.queue.find(request.id):
                raise ValueError(f"{request.id} is already queued or placed")
        requests = tuple(self._under_policy(request) for request in requests)
        if len(requests) > 1:
            first, priority = requests[0], max(request.priority for request in requests)
            group = first.group or first.id
            requests = tuple(
                replace(one, project=first.project, priority=priority, group=group) for one in requests
            )
        for request in requests:
            state.board.policy.observe(request.need)
        spot = self._shrinker.claim_move(requests[0]) if len(requests) == 1 else None
        lane = state.queue.add(requests, apart=spot is not None)
        if spot:
            state.hold(lane, Hold(spot.since, [spot], review_at=spot.since + PATIENCE))

    def withdraw(self, id: str) -> None:
        """Take a request out of the queue. The rest of its group stays, as a smaller group."""
        state = self._state
        if found := state.queue.find(id):
            state.drop_hold(found[0])
            state.queue.remove(*found)
            if rest := tuple(request for request in found[1].requests if request.id != id):
                state.queue.add(rest)

    def restore(self, request: Request, node: str, slices: Sequence[Slice]) -> None:
        """Book an earlier placement. Never fails, even if its card or node is unknown or has shrunk."""
        ledger = self._state.ledger
        self.withdraw(request.id)
        if request.id in ledger.bookings:
            ledger.open(ledger.unbook(request.id))
        request = self._under_policy(request)
        self._state.board.policy.observe(request.need)
        ledger.book(Booking(request, node, tuple(slices), request.submitted_at))

    def release(self, id: str, now: float) -> None:
        """Free what a placed request holds, once its processes are gone."""
        ledger = self._state.ledger
        if id in ledger.bookings:
            self._state.outlook.note_end(ledger.bookings[id], now)
            ledger.open(host := ledger.unbook(id))
            if host:
                host.changed_at = now

    def set_node(self, node: Node, now: float) -> None:
        """Add a ready node, or update it; what is placed on it stays. Remove its claim yourself."""
        market, ledger = self._state.market, self._state.ledger
        if not market.takes_actions(node):
            node = replace(node, closed="the head, which takes actions only if it has cards")
        host = ledger.hosts.get(node.id)
        if host and host.node == node:
            return
        spot = node.type in market.catalog and market.catalog[node.type].spot
        if host:
            host.describe(node, spot)
            ledger.refresh(host)
            ledger.open(host)
        else:
            self._removed.discard(node.id)
            ledger.add_host(host := Host(node, spot, market.rent(node.type), now))
            self._state.outlook.note_node(node.type, now)
            if load := self._buyer.arrived(node.type):
                self._dispatcher.earmarks.append((host, load))
        if node.type in market.catalog and (node.cards or node.head or node.closed is None):
            self._inspect(host, now)

    def _inspect(self, host: Host, now: float) -> None:
        """A sound node teaches its type's capacity; a faulty one, at most that its type is in trouble."""
        market, node = self._state.market, host.node
        expected = len(market.catalog[node.type].cards)
        if (chosen := self._state.settings.cards.get(node.type)) is not None:
            expected = sum(index < expected for index in set(chosen))
        fault = fault_of(node, expected)
        if not host.inspected or (host.fault and not fault):
            market.note_arrival(node, fault, now)
        host.inspected, host.fault = True, fault
        if not fault and market.measure(node, (one.node for one in self._state.ledger.hosts.values())):
            self._recheck_all()

    def remove_node(self, id: str) -> list[str]:
        """Forget a node and release what was placed on it, whose ids are returned."""
        state = self._state
        host = state.ledger.hosts.get(id)
        lost = state.ledger.remove_host(id)
        if host:
            state.board.remove(host)
        if state.queue.named[id]:
            self._removed.add(id)
            self._recheck_all()
        return lost

    def add_claim(self, claim: Claim) -> None:
        """Count on a node that is on its way."""
        market = self._state.market
        self.remove_claim(claim.id)
        market.claims[claim.id] = claim
        market.claimed[claim.type] += 1
        market.version += 1

    def remove_claim(self, id: str) -> None:
        """It has arrived, stalled or been withdrawn."""
        market = self._state.market
        if claim := market.claims.pop(id, None):
            market.claimed -= Counter([claim.type])
            market.version += 1

    def set_outside(self, idle: Mapping[str, int], busy: Mapping[str, int]) -> None:
        """Count, by type, the workers that are neither our nodes nor taken by one of our claims.

        Idle ones can be claimed at once and are already paid for. Busy ones only count against limits.
        """
        market = self._state.market
        market.version += (market.idle, market.busy) != (idle, busy)
        market.idle, market.busy = dict(idle), dict(busy)

    def set_shortages(self, causes: Mapping[str, str]) -> None:
        """Name all the types that cannot be launched at present. Their claims are withdrawn."""
        market = self._state.market
        market.version += market.shortages != causes
        market.shortages = dict(causes)

    def learn(self, type: str, capacity: Capacity) -> None:
        """Replace a type's advertised sizes by measured ones, as stored from `capacities`."""
        # Stored as JSON, its tuples come back as lists.
        capacity = replace(capacity, card_mib=tuple(capacity.card_mib), models=tuple(capacity.models))
        if self._state.market.learn(type, capacity):
            self._recheck_all()

    def capacities(self) -> dict[str, Capacity]:
        """What `set_node` and `learn` have taught, by type, for the scheduler to store."""
        return dict(self._state.market.capacities)

    def impossible(self) -> dict[str, str]:
        """Withdraw the requests that what was learnt rules out; returns each id's reason.

        Cheap: a queue of very many shapes is gone through over several calls.
        """
        state, reasons = self._state, dict[str, str]()
        for lane in list(islice(state.queue.unchecked, FRONT)):
            del state.queue.unchecked[lane]
            # A node that is named may only be late in reporting, unless it is known to be gone.
            named = {need.node for need in lane.needs} - {None, *state.market.catalog}
            if named and not named & self._removed:
                continue
            if problem := admission.refusal(state, lane.needs, lane.project):
                state.drop_hold(lane)
                for ticket in lane.tickets[::-1]:
                    state.queue.remove(lane, ticket)
                    reasons.update((request.id, problem) for request in ticket.requests)
        if not state.queue.unchecked:
            state.queue.unchecked = {}  # a dict that was once large stays slow to go through
            self._removed.clear()
        return reasons

    def place(self, now: float) -> Round:
        """Book all that can start now. A preempted action is named once, and stays booked until released."""
        self._state.outlook.update(now)
        return self._dispatcher.place(now)

    def purchase(self, now: float) -> Purchase:
        """Decide what to rent and give back; call it after `place`, and both every second or so.

        Apply the answer (`add_claim`, `remove_claim`, `remove_node`) before the next call of either.
        """
        self._state.market.end_pauses(now)
        claim, withdraw = self._buyer.decide()
        release = self._shrinker.releases(self._buyer.kept, now)
        evict = self._shrinker.evictions(now)
        return Purchase(*self._shrinker.replacer.amend(claim, withdraw, now), release, evict)

    def explain(self, id: str, now: float) -> Waiting:
        """Say what a queued request waits for."""
        return explain.explain(self._state, id, now)

    def why(self, id: str, now: float) -> str:
        """Give the sentence of `explain` alone."""
        return self.explain(id, now).sentence

    def reserved(self, node: str) -> dict[str, int]:
        """MiB booked on each card of a node, by UUID."""
        if (host := self._state.ledger.hosts.get(node)) is None:
            return {}
        booked = dict.fromkeys((card.uuid for card in host.node.cards), 0)
        for booking in host.bookings.values():
            for piece in booking.slices:
                booked[piece.uuid] = booked.get(piece.uuid, 0) + piece.mib
        return booked

    def largest_slice(self, need: Need) -> int | None:
        """The most `gpu_mib` that this need could be given, or None while a card's size is unknown."""
        return admission.largest_slice(self._state, need)

    def _under_policy(self, request: Request) -> Request:
        need = self._state.under_policy(request.need)
        return request if need is request.need else replace(request, need=need)

    def _recheck_all(self) -> None:
        self._state.queue.unchecked = dict.fromkeys(self._state.queue.lanes.values())
        self._state.ledger.open(None)  # a quota may now allow a card that proved smaller
