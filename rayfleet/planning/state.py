"""All that the planner knows, shared by its parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rayfleet.planning.lanes import Lane, Queue, Rank, rank
from rayfleet.planning.model import ALL_CARDS, Need
from rayfleet.planning.placement.board import Board, Policy
from rayfleet.planning.placement.ledger import Booking, Host, Ledger
from rayfleet.planning.placement.policies import BestFit, Spread
from rayfleet.planning.placement.waste import LeastWaste
from rayfleet.planning.pricing.market import Market, Stock
from rayfleet.planning.pricing.outlook import Outlook
from rayfleet.protocol.catalog import NodeType
from rayfleet.specs.settings import FleetSettings

POLICIES: dict[str, type[Policy]] = {
    "least-waste": LeastWaste,
    "best-fit": BestFit,
    "spread": Spread,
    "whole-gpu": BestFit,
}


@dataclass(eq=False, slots=True)
class Hold:
    """What is kept for a lane's one ticket, from all but higher priorities."""

    since: float
    spots: list[Booking] = field(default_factory=list)  # one for each of its requests, or none
    drains: list[Host] = field(default_factory=list)  # to be given back, so that another type can be rented
    quota_mib: int = 0
    preempting: bool = False
    replacing: bool = False  # it has first call on the limits that its drains free
    review_at: float = 0.0
    applied: bool = False


class State:
    def __init__(self, catalog: Mapping[str, NodeType], max_workers: int, settings: FleetSettings) -> None:
        self.settings = settings
        self.market = Market(catalog, max_workers, settings.max_hourly_cost)
        self.board = Board(POLICIES[settings.policy]())
        self.ledger = Ledger(self.board.touch)
        self.outlook = Outlook(self.ledger.bookings, enabled=settings.policy == "least-waste")
        self.queue = Queue()
        self.holds: dict[Lane, Hold] = {}

    def rank(self, lane: Lane) -> Rank:
        return rank(self.ledger, lane.first)

    def stock(self) -> Stock:
        return self.market.stock(self.ledger.types)

    def open_hosts(self) -> list[Host]:
        return [host for host in self.ledger.hosts.values() if host.open]

    def under_policy(self, need: Need) -> Need:
        exclusive = self.settings.policy == "whole-gpu" and need.gpu_mib is not None
        return replace(need, exclusive=True) if exclusive else need

    def allowance(self, lane: Lane) -> int | None:
        """The GPU memory that the lane's project may still be granted for it; None without a quota."""
        if (quota := self.settings.quotas.get(lane.project)) is None:
            return None
        preempting = (own := self.holds.get(lane)) is not None and own.preempting
        promised = sum(
            hold.quota_mib
            for other, hold in self.holds.items()
            if other.project == lane.project and other is not lane
            if (other.priority, hold.preempting) >= (lane.priority, preempting)
        )
        return max(quota - self.ledger.gpu_mib[lane.project] - promised, 0)

    def least_mib(self, lane: Lane) -> int:
        return sum(self.market.least_mib(need) for need in lane.needs)

    def exceeds_quota(self, lane: Lane) -> bool:
        return (allowance := self.allowance(lane)) is not None and self.least_mib(lane) > allowance

    def too_dear(self, lane: Lane, type: str, actions: float) -> bool:
        """Whether the lane does better on a new node than on one of this type with that many actions."""
        offer, offers = self.market.offers.get(type), self.market.holding(lane.needs[0])
        if not (self.outlook.long and offer and offer.type.price and offers):
            return False
        if lane.priority > 0 or len(lane.needs) > 1 or lane.first.requests[0].preemptible:
            return False  # it is urgent, or can be moved later
        if not self.outlook.too_dear(offer.weight, actions, offers[0].weight):
            return False
        if 0 < offer.type.min_workers >= self.ledger.types[type]:
            return False
        stock = self.stock()
        coming = set(lane.coming) - stock.short
        usable = (one for one in offers if one.name in coming or stock.limit(one) is None)
        return any(self.outlook.too_dear(offer.weight, actions, one.weight) for one in usable)

    def hold(self, lane: Lane, hold: Hold) -> Lane:
        """Returns the lane that the first ticket is in from now on."""
        self.drop_hold(lane)
        own = self.queue.set_apart(lane)
        self.holds[own] = hold
        self.apply(own)
        return own

    def apply(self, lane: Lane) -> None:
        if (hold := self.holds.get(lane)) and not hold.applied:
            hold.applied = True
            for spot in hold.spots:
                self.ledger.promise(spot)
            for host in hold.drains:
                self.ledger.set_draining(host, True)

    def lift(self, lane: Lane) -> None:
        """Make what is held available, for a moment."""
        if (hold := self.holds.get(lane)) and hold.applied:
            hold.applied = False
            for spot in hold.spots:
                self.ledger.revoke(spot)
            for host in hold.drains:
                self.ledger.set_draining(host, False)

    def drop_hold(self, lane: Lane) -> None:
        self.lift(lane)
        if hold := self.holds.pop(lane, None):
            self.ledger.open(None)
            for host in self.held_hosts(hold):
                self.ledger.open(host)

    def held_hosts(self, hold: Hold) -> list[Host]:
        hosts = self.ledger.hosts
        spots = [hosts[spot.node] for spot in hold.spots if spot.node in hosts]
        return spots + [host for host in hold.drains if self.ledger.has(host)]


def capped(need: Need, mib: int | None) -> Need:
    """The need, unable to take more than a quota leaves."""
    return need if mib is None or not need.gpus else replace(need, most_mib=mib)


def rationed(needs: Sequence[Need], least: Sequence[int], mib: int) -> tuple[Need, ...]:
    """Needs that start together, with `mib` of a quota shared out in proportion to the least they take."""
    return tuple(
        capped(need, mib * part // max(sum(least), 1)) if need.whole or need.gpus == ALL_CARDS else need
        for need, part in zip(needs, least, strict=True)
    )
