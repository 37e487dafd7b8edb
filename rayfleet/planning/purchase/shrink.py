"""Giving nodes back: those that have stood empty, and those whose actions can move."""

from rayfleet.planning.model import Preemption, Request
from rayfleet.planning.placement.ledger import Booking, Host
from rayfleet.planning.placement.room import seat
from rayfleet.planning.pricing.faults import GRACE
from rayfleet.planning.purchase.replacement import Replacer
from rayfleet.planning.state import State

SETTLING = 30.0  # seconds without a start or an end, before a node is emptied
_INTERVAL = 5.0
_RETURN_WITHIN = 60.0  # room is kept this long for a moved action that has been released
_MOST_CANDIDATES = 8
_MOST_LANES = 256


class Shrinker:
    def __init__(self, state: State) -> None:
        self._state = state
        self._moves: dict[str, tuple[Booking, float]] = {}  # the room promised, and when it was last needed
        self._looked_at = -float("inf")
        self.replacer = Replacer(state)

    def releases(self, kept: set[Host], now: float) -> list[str]:
        kept = kept.union(self.replacer.arrived())
        return [
            host.node.id
            for host in self._state.ledger.empty
            if host.releasable and not host.promises
            if host.draining or (host not in kept and self._has_lingered(host, now))
        ]

    def _has_lingered(self, host: Host, now: float) -> bool:
        state = self._state
        if host.fault and state.queue.lanes and now - host.arrived_at < GRACE:
            return False
        linger = state.settings.linger
        if "linger" not in state.settings.model_fields_set:  # one that the user chose is kept to
            linger = state.outlook.linger(host.node.type, linger, now)
        return now - host.changed_at >= linger

    def evictions(self, now: float) -> list[Preemption]:
        state, ledger = self._state, self._state.ledger
        if 0 <= now - self._looked_at < _INTERVAL:
            return []
        self._looked_at = now
        self._expire(now)
        if not ledger.preemptible or len(state.queue.lanes) > _MOST_LANES:
            return []
        hosts = state.open_hosts()
        candidates = sorted((host for host in hosts if self._movable(host, now)), key=_dearest_and_emptiest)
        for host in candidates[:_MOST_CANDIDATES]:
            if any(host.hardware.holds(need) for lane in state.queue.lanes.values() for need in lane.needs):
                continue
            # Moving to an empty node would keep that one from being given back.
            targets = [one for one in hosts if one is not host and (one.bookings or not one.releasable)]
            rented = [one for one in self.replacer.arrived(host) if one not in targets]
            if evicted := self._move(host, targets + rented, now):
                return evicted
            self.replacer.consider(host, targets, now)
        return []

    def claim_move(self, request: Request) -> Booking | None:
        """Hand over the room that was promised to an evicted action, now that it is back."""
        if request.id not in self._moves:
            return None
        spot = self._moves.pop(request.id)[0]
        self._state.ledger.open(self._state.ledger.revoke(spot))
        if spot.request.need != request.need:
            return None
        spot.request = request
        return spot

    def _expire(self, now: float) -> None:
        ledger = self._state.ledger
        for id, (spot, needed_at) in list(self._moves.items()):
            if id in ledger.bookings:
                self._moves[id] = spot, now
            elif now - needed_at > _RETURN_WITHIN:
                del self._moves[id]
                ledger.open(ledger.revoke(spot))

    def _movable(self, host: Host, now: float) -> bool:
        kind = self._state.market.catalog.get(host.node.type)
        if not host.releasable or host.promises or not host.bookings or now - host.changed_at < SETTLING:
            return False
        if kind is None or not kind.price or self._state.ledger.types[kind.name] <= kind.min_workers:
            return False
        return all(
            one.request.preemptible and one.request.group is None and not one.leaving
            for one in host.bookings.values()
        )

    def _move(self, host: Host, targets: list[Host], now: float) -> list[Preemption]:
        ledger, bookings = self._state.ledger, list(host.bookings.values())
        seats = [
            one for one in seat([one.request.need for one in bookings], [t.room for t in targets]) if one
        ]
        if len(seats) < len(bookings):
            return []
        spots = [
            targets[at].booking(one.request, grant, now)
            for one, (at, grant) in zip(bookings, seats, strict=True)
        ]
        for booking, spot in zip(bookings, spots, strict=True):
            if spot.gpu_mib > booking.gpu_mib and booking.request.project in self._state.settings.quotas:
                return []
        for booking, spot in zip(bookings, spots, strict=True):
            booking.leaving = True
            ledger.promise(spot)
            self._moves[booking.request.id] = spot, now
        ledger.set_draining(host, True)
        catalog = self._state.market.catalog
        added = {targets[at] for at, _ in seats if targets[at].releasable and not targets[at].bookings}
        price = (catalog[host.node.type].price or 0) - sum(catalog[one.node.type].price or 0 for one in added)
        reason = f"moved so that node {host.node.id} can be given back, which saves ${price:.2f} an hour"
        return [Preemption(booking.request.id, reason) for booking in bookings]


def _dearest_and_emptiest(host: Host) -> tuple[float, int]:
    return -host.rent, len(host.bookings)
