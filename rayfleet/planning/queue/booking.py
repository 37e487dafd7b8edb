"""Books room for a lane's first ticket: for all of its requests, or for none.

Each function returns the bookings in the order of the requests, or an empty list with the ledger as it was.
"""

from collections.abc import Container, Iterable

from rayfleet.planning.lanes import Lane
from rayfleet.planning.model import Need, Request
from rayfleet.planning.needs import bulk
from rayfleet.planning.placement.ledger import Booking, Host
from rayfleet.planning.placement.room import Grant, seat_all, total
from rayfleet.planning.state import State, capped


def book_anywhere(state: State, lane: Lane, now: float) -> list[Booking]:
    """Book where the policy chooses. Notes on the lane whether its quota was the obstacle."""
    lane.over_quota = state.exceeds_quota(lane)
    if lane.over_quota:
        return []
    if len(lane.needs) > 1:
        return _book_group(state, lane, now)
    [request] = lane.requests
    found = _pick(state, lane, request.need)
    if found is None:
        return []
    host, grant = found
    return [_book(state, host, request, grant, now)]


def book_on(state: State, lane: Lane, host: Host, now: float) -> list[Booking]:
    """Book a lone request on this very host."""
    grant = host.room.fit(capped(lane.needs[0], state.allowance(lane)))
    if grant is None:
        return []
    return [_book(state, host, lane.requests[0], grant, now)]


def book_kept_room(state: State, lane: Lane, later: Container[Booking], now: float) -> list[Booking]:
    """Book the very cards that were kept for the lane.

    The promises that were made `later` already allow for this one, so they do not stand in its way.
    """
    bookings: list[Booking] = []
    for promise in state.kept[lane].promises:
        host = state.ledger.hosts.get(promise.node)
        if host is None or not host.open:
            _undo(state, bookings)
            return []
        promised_cards = dict(host.grant_of(promise.slices))
        room = host.room_without(later)
        room.free = [mib if at in promised_cards else 0 for at, mib in enumerate(room.free)]
        grant = room.fit(capped(promise.request.need, state.allowance(lane)))
        if grant is None:
            _undo(state, bookings)
            return []
        bookings.append(_book(state, host, promise.request, grant, now))
    return bookings


def _book_group(state: State, lane: Lane, now: float) -> list[Booking]:
    hosts = state.open_hosts()
    seats = seat_all(lane.needs, [host.room for host in hosts])
    if seats is None:
        return []
    if bookings := _book_one_by_one(state, lane, now):
        return bookings
    # The policy, choosing for one member at a time, left no room for another. The seats have room for all.
    allowance = state.allowance(lane)
    if allowance is not None and sum(total(seat.grant) for seat in seats) > allowance:
        lane.over_quota = True
        return []
    return [
        _book(state, hosts[seat.room], request, seat.grant, now)
        for request, seat in zip(lane.requests, seats, strict=True)
    ]


def _book_one_by_one(state: State, lane: Lane, now: float) -> list[Booking]:
    requests = lane.requests
    booked: dict[str, Booking] = {}
    for request in sorted(requests, key=lambda member: bulk(member.need), reverse=True):
        found = _pick(state, lane, request.need)
        if found is None:
            _undo(state, booked.values())
            return []
        host, grant = found
        booked[request.id] = _book(state, host, request, grant, now)
    return [booked[request.id] for request in requests]


def _pick(state: State, lane: Lane, need: Need) -> tuple[Host, Grant] | None:
    """Ask the policy, and ask again under a cap if its choice would pass the quota."""
    found = state.board.pick(need)
    allowance = state.allowance(lane)
    if found and allowance is not None and total(found[1]) > allowance:
        found = state.board.pick(capped(need, allowance))
        lane.over_quota = found is None
    return found


def _book(state: State, host: Host, request: Request, grant: Grant, now: float) -> Booking:
    booking = host.booking(request, grant, now)
    state.ledger.book(booking)
    return booking


def _undo(state: State, bookings: Iterable[Booking]) -> None:
    for booking in bookings:
        state.ledger.unbook(booking.request.id)
