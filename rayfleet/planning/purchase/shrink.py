"""Gives nodes back: those that have stood empty, and those whose actions can all move elsewhere.

A move is an eviction with room promised on another node. When the scheduler has stopped the action and
queues it again, that room becomes its kept room.
"""

from collections.abc import Iterable
from typing import NamedTuple

from rayfleet.planning.model import Preemption, Request
from rayfleet.planning.placement.ledger import Booking, Host
from rayfleet.planning.placement.room import seat_all
from rayfleet.planning.pricing.faults import GRACE
from rayfleet.planning.purchase.replacement import Replacer
from rayfleet.planning.state import State

SETTLING = 30.0  # seconds without a start or an end, before a node is emptied
_INTERVAL = 5.0
_RETURN_WITHIN = 60.0  # room is kept this long for a moved action that has been released
_MOST_CANDIDATES = 8
_MOST_LANES = 256


class _Move(NamedTuple):
    promise: Booking
    seen_at: float  # when the action was last seen on its old node


class Shrinker:
    def __init__(self, state: State, replacer: Replacer) -> None:
        self._state = state
        self._replacer = replacer
        self._moves: dict[str, _Move] = {}
        self._looked_at = -float("inf")

    def releases(self, counted_on: set[Host], now: float) -> list[str]:
        """List the empty nodes that have been drained, or have lingered and are not counted on."""
        counted_on = counted_on.union(self._replacer.arrived())
        return [
            host.node.id
            for host in self._state.ledger.empty
            if host.releasable and not host.promises
            if host.draining or (host not in counted_on and self._has_lingered(host, now))
        ]

    def _has_lingered(self, host: Host, now: float) -> bool:
        state = self._state
        if host.fault and state.queue.lanes and now - host.arrived_at < GRACE:
            return False  # its cards may yet come up
        if host.node.warm and not host.fault:
            return False
        linger = state.settings.linger
        if "linger" not in state.settings.model_fields_set:  # one that the user chose is kept to
            linger = state.outlook.linger(host.node.type, linger, now)
        return now - host.changed_at >= linger

    def evictions(self, now: float) -> list[Preemption]:
        """Every few seconds, try to empty one node. Returns the actions to move."""
        state = self._state
        if 0 <= now - self._looked_at < _INTERVAL:
            return []
        self._looked_at = now
        self._expire_moves(now)
        if not state.ledger.preemptible or len(state.queue.lanes) > _MOST_LANES:
            return []
        hosts = state.open_hosts()
        candidates = sorted((host for host in hosts if self._movable(host, now)), key=_dearest_and_emptiest)
        for host in candidates[:_MOST_CANDIDATES]:
            if evicted := self._try_to_empty(host, hosts, now):
                return evicted
        return []

    def take_promise(self, request: Request) -> Booking | None:
        """Hand over the room that was promised to a moved action, now that it is back in the queue."""
        move = self._moves.pop(request.id, None)
        if move is None:
            return None
        self._revoke(move.promise)
        if move.promise.request.need != request.need:
            return None
        move.promise.request = request
        return move.promise

    def _expire_moves(self, now: float) -> None:
        for id, move in list(self._moves.items()):
            if id in self._state.ledger.bookings:
                self._moves[id] = _Move(move.promise, now)
            elif now - move.seen_at > _RETURN_WITHIN:
                del self._moves[id]
                self._revoke(move.promise)

    def _revoke(self, promise: Booking) -> None:
        ledger = self._state.ledger
        ledger.note_freed(ledger.revoke(promise))

    def _movable(self, host: Host, now: float) -> bool:
        """Say whether giving the node back would save money, and all its actions may be moved."""
        if not host.releasable or host.promises or not host.bookings or now - host.changed_at < SETTLING:
            return False
        kind = self._state.market.catalog.get(host.node.type)
        if host.node.warm or kind is None or not kind.price:
            return False
        if self._state.ledger.types[kind.name] <= kind.min_workers:
            return False
        return all(map(_may_move, host.bookings.values()))

    def _try_to_empty(self, host: Host, hosts: list[Host], now: float) -> list[Preemption]:
        """Move the host's actions if the others have room, or else consider renting cheaper nodes."""
        if any(host.hardware.suits_any(lane.needs) for lane in self._state.queue.lanes.values()):
            return []
        # Moving to an empty node would keep that one from being given back.
        targets = [other for other in hosts if other is not host and (other.bookings or not other.releasable)]
        rented = [other for other in self._replacer.arrived(host) if other not in targets]
        evicted = self._move(host, targets + rented, now)
        if not evicted:
            self._replacer.consider(host, targets, now)
        return evicted

    def _move(self, host: Host, targets: list[Host], now: float) -> list[Preemption]:
        ledger = self._state.ledger
        promises = self._room_elsewhere(host, targets, now)
        if not promises:
            return []
        saving = self._saving(host, (ledger.hosts[promise.node] for promise in promises.values()))
        for booking, promise in promises.items():
            booking.leaving = True
            ledger.promise(promise)
            self._moves[booking.request.id] = _Move(promise, now)
        ledger.set_draining(host, True)
        reason = f"moved so that node {host.node.id} can be given back, which saves ${saving:.2f} an hour"
        return [Preemption(booking.request.id, reason) for booking in promises]

    def _room_elsewhere(self, host: Host, targets: list[Host], now: float) -> dict[Booking, Booking]:
        """Find room on the targets for every booking of the host, or for none."""
        bookings = list(host.bookings.values())
        seats = seat_all(host.needs(), [target.room for target in targets])
        if seats is None:
            return {}
        promises = {}
        for booking, found in zip(bookings, seats, strict=True):
            promise = targets[found.room].booking(booking.request, found.grant, now)
            if promise.gpu_mib > booking.gpu_mib and booking.request.project in self._state.settings.quotas:
                return {}  # a larger whole card might pass the quota
            promises[booking] = promise
        return promises

    def _saving(self, host: Host, targets: Iterable[Host]) -> float:
        """Give the host's price, less that of the targets that are kept only for its actions."""
        catalog = self._state.market.catalog
        added = [target for target in dict.fromkeys(targets) if target.releasable and not target.bookings]
        added_price = sum(catalog[target.node.type].price or 0 for target in added)
        return (catalog[host.node.type].price or 0) - added_price


def _may_move(booking: Booking) -> bool:
    request = booking.request
    return request.preemptible and request.returns and request.group is None and not booking.leaving


def _dearest_and_emptiest(host: Host) -> tuple[float, int]:
    return -host.rent, len(host.bookings)
