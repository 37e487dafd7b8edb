"""Keeps busy actions apart, where that costs nothing more.

It runs when the rounds of placement are over, and only gives other cards to actions that are about to start.
So the same actions start as would without it, and nothing that is running moves.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from rayfleet.planning.model import Need, Placement, Slice
from rayfleet.planning.placement.crowding import CROWDED, LIGHT, load
from rayfleet.planning.placement.demand import Demand
from rayfleet.planning.placement.ledger import Booking, Host
from rayfleet.planning.placement.room import Grant, Room
from rayfleet.planning.state import State

_MOST_RANKED = 512  # nodes, among which those that stay up anyway are sought
_OTHER_NODES = 8  # of those, whose cards are looked at
_MOST_TRIES = 8  # cards, for one slice
_MOST_WAITING = 32  # lanes, or different needs; with more, some are taken to wait for any node

_NO_CARD = "no quieter card of that model had room, on its node or on one that stays up anyway"
_AWAITED = "other actions were waiting for the room on quieter cards"
_WOULD_SPOIL = "taking a quieter card would have broken up room that recent requests need"


class _Seat(NamedTuple):
    """Another card for a slice."""

    load: int  # with the action on it
    host: Host
    at: int


class Spacer:
    """Serves one call of `place`."""

    def __init__(self, state: State, now: float) -> None:
        self._state = state
        self._now = now
        self._demand: Demand | None = None
        self._awaited: dict[Host, bool] = {}

    def respace(self, placements: list[Placement]) -> None:
        """Replace the placements that crowd a card. The last goes first, as the earlier had first choice."""
        ledger = self._state.ledger
        for number in reversed(range(len(placements))):
            booking = ledger.bookings[placements[number].id]
            if note := self._respace_one(booking):
                placement = ledger.hosts[booking.node].placement(booking)
                placements[number] = replace(placement, note=note)

    def _respace_one(self, booking: Booking) -> str | None:
        """Move those of its slices that crowd a card. Gives a sentence on that, if any did."""
        wanted = self._state.utilizations.of(booking)
        is_light = wanted is not None and wanted < LIGHT
        if is_light or booking.request.need.whole or booking.leaving:
            return None
        notes = [self._respace_slice(booking, piece, wanted) for piece in booking.slices]
        return " ".join(dict.fromkeys(filter(None, notes))) or None

    def _respace_slice(self, booking: Booking, piece: Slice, wanted: int | None) -> str | None:
        home = self._state.ledger.hosts[booking.node]
        neighbours = self._state.utilizations.by_card(home, without=booking)[piece.uuid]
        crowding = load([wanted, *neighbours])
        if crowding <= CROWDED:
            return None
        seats = [seat for seat in self._seats(booking, piece, wanted) if seat.load <= crowding - LIGHT]
        awaited = {host for host in {seat.host for seat in seats} if self._is_awaited(host)}
        unclaimed = sorted((seat for seat in seats if seat.host not in awaited), key=lambda seat: seat.load)
        if seat := self._first_harmless(booking, piece, unclaimed[:_MOST_TRIES]):
            self._move(booking, piece, seat)
            return f"It was kept away from busy actions on card {piece.index} of node {home.node.id}."
        obstacle = _WOULD_SPOIL if unclaimed else _AWAITED if seats else _NO_CARD
        return f"It was placed beside busy actions, as {obstacle}."

    def _seats(self, booking: Booking, piece: Slice, wanted: int | None) -> Iterator[_Seat]:
        """Find the cards that have room for the slice. One of another model, maybe slower, is not taken."""
        home = self._state.ledger.hosts[booking.node]
        ((home_at, _),) = home.grant_of([piece])
        model = home.hardware.models[home_at]
        # Nor is one that its group has: NCCL refuses two ranks on one card.
        held = {one.uuid for mate in self._state.ledger.mates(booking) for one in mate.slices}
        for host in (home, *self._other_hosts(booking, home)):
            figures = self._state.utilizations.by_card(host, without=booking)
            barred = host.room.barred(booking.request.need)
            for at, card in enumerate(host.node.cards):
                is_allowed = card.model == model and card.uuid not in held and at not in barred
                if is_allowed and host.room.free[at] >= piece.mib:
                    yield _Seat(load([wanted, *figures[card.uuid]]), host, at)

    def _other_hosts(self, booking: Booking, home: Host) -> list[Host]:
        """List the nodes to which the action could go for nothing: it keeps none up, and fetches no more."""
        need = booking.request.need
        if len(booking.slices) > 1:
            return []
        at_hand = _data_without(home, booking)
        hosts = (
            host
            for host in islice(self._state.board.ranked(need), _MOST_RANKED)
            if host is not home and self._stays_anyway(host)
            if host.hardware.spot == home.hardware.spot
            if host.data_at_hand(need) >= at_hand
        )
        return list(islice(hosts, _OTHER_NODES))

    def _stays_anyway(self, host: Host) -> bool:
        """Say whether a node costs the same however long its actions run."""
        node = host.node
        if node.head or node.stays_up:
            return True
        kind = self._state.market.catalog.get(node.type)
        if kind is None:
            return False
        return kind.price == 0 or self._state.ledger.types[node.type] <= kind.min_workers

    def _is_awaited(self, host: Host) -> bool:
        """Say whether something still waits that could run on this host, once enough has ended there."""
        if len(self._state.queue.lanes) > _MOST_WAITING or len(self._waiting) > _MOST_WAITING:
            return True
        if host not in self._awaited:
            self._awaited[host] = host.hardware.suits_any(self._waiting)
        return self._awaited[host]

    @cached_property
    def _waiting(self) -> set[Need]:
        """The different needs that wait for room. A large group has many that are alike."""
        lanes = self._state.queue.lanes.values()
        return {need for lane in lanes if not lane.over_quota for need in lane.needs}

    def _first_harmless(self, booking: Booking, piece: Slice, seats: list[_Seat]) -> _Seat | None:
        if not seats:
            return None
        demand = self._demand = self._demand or self._state.recent.demand(self._now)
        home = self._state.ledger.hosts[booking.node]
        vacated = home.room_without({booking})
        places_at_home = demand.places(home.room)
        unmoved = home.grant_of(one for one in booking.slices if one != piece)
        for seat in seats:
            grant = (*unmoved, (seat.at, piece.mib))
            if seat.host is home:
                before = places_at_home
                after = demand.places(_after_taking(vacated, booking, grant))
            else:
                before = places_at_home + demand.places(seat.host.room)
                after = demand.places(vacated) + demand.places(_after_taking(seat.host.room, booking, grant))
            if demand.is_harmless(before, after):
                return seat
        return None

    def _move(self, booking: Booking, piece: Slice, seat: _Seat) -> None:
        ledger = self._state.ledger
        card = seat.host.node.cards[seat.at]
        moved = Slice(card.uuid, card.index, piece.mib)
        slices = [moved if one == piece else one for one in booking.slices]
        ledger.note_freed(ledger.unbook(booking.request.id))
        booking.node = seat.host.node.id
        booking.slices = tuple(sorted(slices, key=lambda one: one.index))
        ledger.book(booking)
        seat.host.changed_at = self._now


def _after_taking(room: Room, booking: Booking, grant: Grant) -> Room:
    after = room.copy()
    after.take(booking.request.need, grant)
    return after


def _data_without(home: Host, booking: Booking) -> int:
    """Give the MiB of the action's data that its node would have without it."""
    data = booking.request.need.data
    if not data:
        return 0
    at_hand = home.node.cached | home.room_without({booking}).data
    return sum(mib for key, mib in data if key in at_hand)
