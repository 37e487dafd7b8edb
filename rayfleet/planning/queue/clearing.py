"""Finds room for a waiting ticket that others must leave first: by preemption, or in their own time."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from rayfleet.planning.lanes import Lane
from rayfleet.planning.model import Need, Preemption
from rayfleet.planning.needs import bulk
from rayfleet.planning.placement.ledger import Booking, Host
from rayfleet.planning.placement.room import Grant, seat, total
from rayfleet.planning.pricing.packing import cheapest
from rayfleet.planning.state import Hold, State, capped

_MOST_DRAINED = 16

Cost = tuple[float, ...]


def may_preempt(state: State, lane: Lane, booking: Booking) -> bool:
    mates = state.ledger.mates(booking)
    return all(one.request.preemptible and one.request.priority < lane.priority for one in mates)


def preempt(state: State, lane: Lane, hosts: Iterable[Host], now: float) -> list[Preemption] | None:
    """Hold room for the lane's first ticket, at the cost of the lowest priorities and the least work."""

    def loss(booking: Booking) -> Cost:
        mates = state.ledger.mates(booking)
        return booking.request.priority, len(mates), (now - booking.since) * len(mates)

    found = _clear(state, lane, list(hosts), lambda one: may_preempt(state, lane, one), loss, now)
    if found is None:
        return None
    spots, victims = found
    preemptions = stop(state, victims, lane)
    # With nobody on the way out, waiting would free nothing.
    if not any(one.leaving for spot in spots for one in state.ledger.hosts[spot.node].bookings.values()):
        return None
    state.hold(lane, Hold(now, spots, quota_mib=sum(spot.gpu_mib for spot in spots), preempting=True))
    return preemptions


def stop(state: State, victims: Iterable[Booking], lane: Lane) -> list[Preemption]:
    reason = f"preempted for {lane.first.requests[0].id}, which has priority {lane.priority}"
    stopped = []
    for victim in victims:
        for mate in state.ledger.mates(victim):
            if not mate.leaving:
                mate.leaving = True
                stopped.append(Preemption(mate.request.id, reason))
    return stopped


def soonest_spots(state: State, lane: Lane, now: float) -> tuple[list[Booking], float] | None:
    """The room likely to be free soonest, and the age of the oldest action in the way.

    Durations are unknown, but an action that has run for long tends to go on for long.
    """
    hosts = [
        host
        for host in state.open_hosts()
        if all(promise.request.priority < lane.priority for promise in host.promises)
    ]
    found = _clear(state, lane, hosts, lambda _: True, lambda booking: (now - booking.since,), now)
    return found and (found[0], max((now - one.since for one in found[1]), default=0.0))


def hosts_to_replace(state: State, lane: Lane, removable: Callable[[Booking], bool]) -> list[Host] | None:
    """The workers, of no use to the lane, whose going would let the limits allow what it needs."""
    hosts = state.open_hosts()
    useful = [host for host in hosts if any(host.hardware.holds(need) for need in lane.needs)]
    seats = seat(lane.needs, [host.hardware.empty() for host in useful])
    needs = Counter(need for need, found in zip(lane.needs, seats, strict=True) if found is None)
    if not needs:
        return None
    spare = [
        host
        for host in hosts
        if host.releasable and not host.promises and host not in useful
        if all(map(removable, host.bookings.values()))
    ]
    spare.sort(key=lambda host: -min((one.since for one in host.bookings.values()), default=float("inf")))

    def enough(gone: Sequence[Host]) -> bool:
        ready = state.ledger.types - Counter(host.node.type for host in gone)
        stock = state.market.stock(ready, outsiders=False)
        return not any(cheapest(state.market, stock, list(needs), list(needs.values())).left)

    chosen = spare[: _MOST_DRAINED * len(lane.needs)]
    if not enough(chosen):
        return None
    for host in reversed(chosen.copy()):
        if enough(fewer := [other for other in chosen if other is not host]):
            chosen = fewer
    return chosen


def _clear(
    state: State,
    lane: Lane,
    hosts: Sequence[Host],
    removable: Callable[[Booking], bool],
    loss: Callable[[Booking], Cost],
    now: float,
) -> tuple[list[Booking], list[Booking]] | None:
    """A spot for each request of the lane's first ticket, and the bookings that are in the way."""
    requests, allowance = lane.first.requests, state.allowance(lane)
    spots: dict[int, Booking] = {}
    victims: dict[Booking, None] = {}
    for member in sorted(range(len(requests)), key=lambda at: bulk(requests[at].need), reverse=True):
        need = capped(requests[member].need, allowance)
        options = []
        for host in hosts:
            gone = {one for one in host.bookings.values() if one.leaving or one in victims}
            gone.update(one for one in host.promises if one.request.priority < lane.priority)
            gone.difference_update(spots.values())
            others = [one for one in host.bookings.values() if one not in gone and removable(one)]
            if host.open and (way := _make_way(host, need, gone, sorted(others, key=loss, reverse=True))):
                worst = max(map(loss, way[1]), default=(-float("inf"),))
                options.append(((worst[0], len(way[1]), *worst[1:]), host, way))
        if not options:
            break
        _, host, (grant, in_the_way) = min(options, key=lambda option: option[0])
        spots[member] = host.booking(requests[member], grant, now)
        state.ledger.promise(spots[member])
        victims.update(dict.fromkeys(in_the_way))
        allowance = allowance and allowance - total(grant)
    for spot in spots.values():
        state.ledger.revoke(spot)
    return ([spots[at] for at in sorted(spots)], list(victims)) if len(spots) == len(requests) else None


def _make_way(
    host: Host, need: Need, gone: set[Booking], dearest_first: list[Booking]
) -> tuple[Grant, list[Booking]] | None:
    """Remove them all, then let each come back that leaves the need its room."""
    room = host.room_without({*gone, *dearest_first})
    if (grant := room.fit(need)) is None:
        return None
    in_the_way = []
    for booking in dearest_first:
        trial = room.copy()
        trial.take(booking.request.need, host.grant_of(booking.slices))
        if (still := trial.fit(need)) is None:
            in_the_way.append(booking)
        else:
            room, grant = trial, still
    return grant, in_the_way
