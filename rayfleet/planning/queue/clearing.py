"""Finds room for a waiting ticket that others must leave first: by preemption, or in their own time."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rayfleet.planning.lanes import Lane
from rayfleet.planning.model import Need, Preemption
from rayfleet.planning.needs import hardest_first
from rayfleet.planning.placement.ledger import Booking, Host
from rayfleet.planning.placement.room import Grant, total, unseated
from rayfleet.planning.pricing.packing import cheapest
from rayfleet.planning.state import KeptRoom, State, capped

_MOST_DRAINED = 16  # nodes, for each request of a ticket

Loss = tuple[float, ...]  # what it costs to remove a booking; the first figure weighs most


class Clearing(NamedTuple):
    """Room for each request of a ticket, and the bookings that are in its way."""

    promises: list[Booking]
    in_the_way: list[Booking]

    def oldest_age(self, now: float) -> float:
        return max((now - booking.since for booking in self.in_the_way), default=0.0)


def may_preempt(state: State, lane: Lane, booking: Booking) -> bool:
    mates = state.ledger.mates(booking)
    return all(mate.request.preemptible and mate.request.priority < lane.priority for mate in mates)


def ends_by_itself(booking: Booking) -> bool:
    """Say whether room may be kept until its end. A Ray cluster might wait for that very room for ever."""
    return booking.leaving or not booking.request.in_cluster


def preempt(state: State, lane: Lane, hosts: Iterable[Host], now: float) -> list[Preemption] | None:
    """Make and keep room for the lane's first ticket, at the cost of the lowest priorities and least work.

    Returns the actions to stop, which may be none if enough are stopping already; or None if it cannot.
    """

    def loss(booking: Booking) -> Loss:
        mates = state.ledger.mates(booking)
        return booking.request.priority, len(mates), (now - booking.since) * len(mates)

    search = _Search(state, lane, list(hosts), lambda booking: may_preempt(state, lane, booking), loss)
    clearing = search.run(now)
    if clearing is None:
        return None
    preemptions = stop(state, clearing.in_the_way, lane)
    # With nobody on the way out, waiting would free nothing.
    if not any(state.ledger.hosts[promise.node].has_leavers for promise in clearing.promises):
        return None
    quota_mib = sum(promise.gpu_mib for promise in clearing.promises)
    state.keep_room(lane, KeptRoom(now, clearing.promises, quota_mib=quota_mib, preempting=True))
    return preemptions


def stop(state: State, victims: Iterable[Booking], lane: Lane) -> list[Preemption]:
    """Mark the victims and the rest of their groups as leaving. Returns those that were not yet."""
    reason = f"preempted for {lane.requests[0].id}, which has priority {lane.priority}"
    stopped = []
    for victim in victims:
        for mate in state.ledger.mates(victim):
            if not mate.leaving:
                mate.leaving = True
                stopped.append(Preemption(mate.request.id, reason))
    return stopped


def soonest_room(state: State, lane: Lane, now: float) -> Clearing | None:
    """Find the room for the lane's first ticket that is likely to be free soonest.

    Durations are unknown, but an action that has run for long tends to go on for long.
    """
    hosts = [
        host
        for host in state.open_hosts()
        if all(promise.request.priority < lane.priority for promise in host.promises)
    ]
    return _Search(state, lane, hosts, ends_by_itself, lambda booking: (now - booking.since,)).run(now)


def hosts_to_replace(state: State, lane: Lane, removable: Callable[[Booking], bool]) -> list[Host] | None:
    """Find workers that are of no use to the lane, and whose going lets the limits allow what it needs."""
    hosts = state.open_hosts()
    useful = [host for host in hosts if host.hardware.suits_any(lane.needs)]
    lacking = Counter(unseated(lane.needs, [host.hardware.empty() for host in useful]))
    if not lacking:
        return None
    spare = [host for host in hosts if host not in useful and _can_be_emptied(host, removable)]
    spare = _not_awaited_by_groups(state, lane, spare)
    spare.sort(key=_oldest_start, reverse=True)
    chosen = spare[: _MOST_DRAINED * len(lane.needs)]
    if not _rentable_without(state, chosen, lacking):
        return None
    return _fewest_to_go(state, chosen, lacking)


def _not_awaited_by_groups(state: State, lane: Lane, hosts: list[Host]) -> list[Host]:
    """Leave out the hosts of a group whose other nodes are coming, or it would rent them again for ever."""
    gathering = {
        need
        for other in state.queue.front()
        if other is not lane and len(other.needs) > 1 and other.covered and other.priority >= lane.priority
        for need in other.needs
    }
    return [host for host in hosts if not host.hardware.suits_any(gathering)]


def _fewest_to_go(state: State, hosts: list[Host], lacking: Counter[Need]) -> list[Host]:
    """Spare each host, the last first, whose going the limits do not require."""
    chosen = hosts
    for host in reversed(hosts):
        fewer = [other for other in chosen if other is not host]
        if _rentable_without(state, fewer, lacking):
            chosen = fewer
    return chosen


def _can_be_emptied(host: Host, removable: Callable[[Booking], bool]) -> bool:
    return host.releasable and not host.promises and all(map(removable, host.bookings.values()))


def _oldest_start(host: Host) -> float:
    return min((booking.since for booking in host.bookings.values()), default=float("inf"))


def _rentable_without(state: State, gone: Sequence[Host], needs: Counter[Need]) -> bool:
    """Say whether the limits would allow new nodes for all the needs, once these hosts are gone."""
    ready = state.ledger.types - Counter(host.node.type for host in gone)
    stock = state.market.stock(ready, outsiders=False)
    return not any(cheapest(state.market, stock, list(needs), list(needs.values())).left)


class _Way(NamedTuple):
    """How one need could get room on one host."""

    host: Host
    grant: Grant
    in_the_way: list[Booking]


@dataclass
class _Search:
    """One search for a Clearing. It leaves the ledger as it was."""

    state: State
    lane: Lane
    hosts: Sequence[Host]
    removable: Callable[[Booking], bool]
    loss: Callable[[Booking], Loss]

    def __post_init__(self) -> None:
        self._promises: dict[int, Booking] = {}  # by the request's position in the ticket
        self._victims: dict[Booking, None] = {}

    def run(self, now: float) -> Clearing | None:
        ledger = self.state.ledger
        requests = self.lane.requests
        allowance = self.state.allowance(self.lane)
        for member in hardest_first(self.lane.needs):
            way = self._cheapest_way(capped(requests[member].need, allowance))
            if way is None:
                break
            # It is promised for now, so that the next member does not count on the same room.
            self._promises[member] = way.host.booking(requests[member], way.grant, now)
            ledger.promise(self._promises[member])
            self._victims.update(dict.fromkeys(way.in_the_way))
            if allowance:
                allowance -= total(way.grant)
        for promise in self._promises.values():
            ledger.revoke(promise)
        if len(self._promises) < len(requests):
            return None
        return Clearing([self._promises[member] for member in range(len(requests))], list(self._victims))

    def _cheapest_way(self, need: Need) -> _Way | None:
        ways = (self._way_on(host, need) for host in self.hosts if host.open)
        return min(filter(None, ways), key=self._cost, default=None)

    def _cost(self, way: _Way) -> Loss:
        worst = max(map(self.loss, way.in_the_way), default=(-float("inf"),))
        return worst[0], len(way.in_the_way), *worst[1:]

    def _way_on(self, host: Host, need: Need) -> _Way | None:
        """Remove all that may go, then let each come back, dearest first, that leaves the need its room."""
        gone = self._going_anyway(host)
        others = [one for one in host.bookings.values() if one not in gone and self.removable(one)]
        room = host.room_without({*gone, *others})
        grant = room.fit(need)
        if grant is None:
            return None
        in_the_way = []
        for booking in sorted(others, key=self.loss, reverse=True):
            trial = room.copy()
            trial.take(booking.request.need, host.grant_of(booking.slices))
            grant_beside_it = trial.fit(need)
            if grant_beside_it is None:
                in_the_way.append(booking)
            else:
                room = trial
                grant = grant_beside_it
        return _Way(host, grant, in_the_way)

    def _going_anyway(self, host: Host) -> set[Booking]:
        """Find what costs nothing more to remove: leavers, victims, and promises to lower priorities."""
        gone = {booking for booking in host.bookings.values() if booking.leaving or booking in self._victims}
        gone.update(promise for promise in host.promises if promise.request.priority < self.lane.priority)
        gone.difference_update(self._promises.values())
        return gone
