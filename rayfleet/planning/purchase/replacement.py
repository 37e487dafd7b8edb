"""Renting cheaper nodes for the preemptible actions of a costly one. They move once those are ready."""

from collections import Counter
from dataclasses import dataclass

from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.placement.room import seat
from rayfleet.planning.pricing.packing import cheapest
from rayfleet.planning.state import State

LEAST_AGE = 600.0  # seconds; a younger action is likely to end before the move has paid
_LONGEST_WAIT = 900.0
_RETRY_AFTER = 3600.0
_MOST_OF_PRICE = 0.8  # both are paid for during the boot, and the actions start again


@dataclass(slots=True)
class _Order:
    host: Host
    types: Counter[str]
    since: float
    sent: bool = False


class Replacer:
    """One node is replaced at a time. The limits must allow it and its replacements together."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._order: _Order | None = None
        self._tried: dict[Host, float] = {}

    def consider(self, host: Host, targets: list[Host], now: float) -> None:
        """Order nodes for those of the host's actions that have no room on the targets."""
        state, market = self._state, self._state.market
        self._tried = {one: at for one, at in self._tried.items() if now - at < _RETRY_AFTER}
        if self._order or host in self._tried:
            return
        if any(now - one.since < LEAST_AGE for one in host.bookings.values()):
            return
        needs, rooms = [one.request.need for one in host.bookings.values()], [one.room for one in targets]
        rest = Counter(need for need, found in zip(needs, seat(needs, rooms), strict=True) if found is None)
        plan = cheapest(market, state.stock(), list(rest), list(rest.values()))
        offers = [offer for offer, _ in plan.nodes]
        if not offers or any(plan.left) or any(offer.type.price is None for offer in offers):
            return
        price = sum(offer.type.price or 0.0 for offer in offers)
        if price > _MOST_OF_PRICE * (market.catalog[host.node.type].price or 0.0):
            return
        if all(seat(needs, rooms + [offer.sure.empty() for offer in offers])):
            self._order = _Order(host, Counter(offer.name for offer in offers), now)
            self._tried[host] = now

    def amend(self, claim: list[str], withdraw: list[str], now: float) -> tuple[list[str], list[str]]:
        """Add the order to what the queue needs, which comes first."""
        state, order = self._state, self._order
        if order is None:
            return claim, withdraw
        if (
            not (state.ledger.has(order.host) and order.host.open and order.host.bookings)
            or now - order.since > _LONGEST_WAIT
            or order.types.keys() & state.market.shortages
        ):
            self._order = None
            return claim, withdraw
        if not order.sent:
            order.sent = True
            if claim:  # together they might pass a limit
                self._order = None
                del self._tried[order.host]
            return claim or list(order.types.elements()), withdraw
        coming = order.types - Counter(host.node.type for host in self.arrived(order.host))
        unwanted = []
        for id in withdraw:
            if coming[type := state.market.claims[id].type] > 0:
                coming[type] -= 1
            else:
                unwanted.append(id)
        return claim, unwanted

    def arrived(self, host: Host | None = None) -> list[Host]:
        """The empty nodes that have come for this host, or for any."""
        if (order := self._order) is None or host not in (None, order.host):
            return []
        empty = self._state.ledger.empty
        return [
            one
            for one in empty
            if one.node.type in order.types and one.arrived_at >= order.since and one.open
        ]
