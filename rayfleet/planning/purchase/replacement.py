"""Rents cheaper nodes for the preemptible actions of a costly one. They move once those are ready."""

from collections import Counter
from dataclasses import dataclass

from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.placement.room import Room, unseated
from rayfleet.planning.pricing.market import Offer
from rayfleet.planning.pricing.packing import cheapest
from rayfleet.planning.state import State

LEAST_AGE = 600.0  # seconds; a younger action is likely to end before the move has paid
_LONGEST_WAIT = 900.0
_RETRY_AFTER = 3600.0
_MOST_OF_PRICE = 0.8  # both are paid for during the boot, and the actions start again


@dataclass(slots=True)
class _Order:
    """The nodes, by type, that are to take the place of one host."""

    host: Host
    types: Counter[str]
    since: float
    claimed: bool = False


class Replacer:
    """Replaces one node at a time. The limits must allow it and its replacements together."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._order: _Order | None = None
        self._tried_at: dict[Host, float] = {}

    def consider(self, host: Host, targets: list[Host], now: float) -> None:
        """Order nodes for those of the host's actions that have no room on the targets, if that pays."""
        self._tried_at = {other: at for other, at in self._tried_at.items() if now - at < _RETRY_AFTER}
        if self._order or host in self._tried_at:
            return
        if any(now - booking.since < LEAST_AGE for booking in host.bookings.values()):
            return
        offers = self._replacements(host, [target.room for target in targets])
        if offers and self._cheap_enough(offers, host):
            self._order = _Order(host, Counter(offer.name for offer in offers), now)
            self._tried_at[host] = now

    def _replacements(self, host: Host, rooms: list[Room]) -> list[Offer]:
        """Find the cheapest new nodes that, with these rooms, surely take all the host's actions."""
        needs = host.needs()
        lacking = Counter(unseated(needs, rooms))
        packing = cheapest(self._state.market, self._state.stock(), list(lacking), list(lacking.values()))
        offers = [offer for offer, _ in packing.nodes]
        if any(packing.left) or unseated(needs, rooms + [offer.sure.empty() for offer in offers]):
            return []
        return offers

    def _cheap_enough(self, offers: list[Offer], host: Host) -> bool:
        if any(offer.type.price is None for offer in offers):
            return False
        old_price = self._state.market.catalog[host.node.type].price or 0.0
        return sum(offer.type.price or 0.0 for offer in offers) <= _MOST_OF_PRICE * old_price

    def amend(self, claim: list[str], withdraw: list[str], now: float) -> tuple[list[str], list[str]]:
        """Add the order to the claims that the queue makes and withdraws. The queue comes first."""
        order = self._order
        if order is None:
            return claim, withdraw
        if self._lapsed(order, now):
            self._order = None
            return claim, withdraw
        if order.claimed:
            return claim, self._not_for(order, withdraw)
        if claim:  # together they might pass a limit, so the order is dropped and may be made again
            self._order = None
            del self._tried_at[order.host]
            return claim, withdraw
        order.claimed = True
        return list(order.types.elements()), withdraw

    def _lapsed(self, order: _Order, now: float) -> bool:
        host = order.host
        if not (self._state.ledger.has(host) and host.open and host.bookings):
            return True
        return now - order.since > _LONGEST_WAIT or bool(order.types.keys() & self._state.market.shortages)

    def _not_for(self, order: _Order, claim_ids: list[str]) -> list[str]:
        """Leave out the claims that the order still waits for."""
        awaited = order.types - Counter(host.node.type for host in self.arrived(order.host))
        others = []
        for id in claim_ids:
            type = self._state.market.claims[id].type
            if awaited[type] > 0:
                awaited[type] -= 1
            else:
                others.append(id)
        return others

    def arrived(self, host: Host | None = None) -> list[Host]:
        """List the empty nodes that have come to replace this host, or any host."""
        order = self._order
        if order is None or host not in (None, order.host):
            return []
        return [
            new
            for new in self._state.ledger.empty
            if new.node.type in order.types and new.arrived_at >= order.since and new.open
        ]
