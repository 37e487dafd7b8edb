"""The simple placement policies, and what all but `spread` do to let rented nodes empty."""

from rayfleet.planning.model import Need
from rayfleet.planning.placement.board import Array, Board, View

_RENT_OVER_FIT = 10  # money comes before a snug fit


def reluctance(view: View) -> Array:
    """Give each node's rent, times the chance that one more action is what keeps it from being given back."""
    costs: Array = _RENT_OVER_FIT * view.rent / (1 + view.staying)
    return costs


class _Fixed:
    """A policy that learns nothing from the requests."""

    def observe(self, need: Need) -> None:
        pass

    def prepare(self, board: Board) -> bool:
        return False


class BestFit(_Fixed):
    """Takes the card with the least memory left over; then the node with the least."""

    def card_costs(self, view: View, need: Need) -> Array:
        return view.free

    def node_costs(self, view: View, need: Need, chosen: Array) -> Array:
        left_over = ((view.free - view.take) * chosen).sum(1)
        # The small terms only break ties.
        mib = left_over + 1e-4 * view.free.sum(1) + 1e-9 * view.milli_cpus
        costs: Array = mib / 16384 + reluctance(view)
        return costs


class Spread(_Fixed):
    """Takes the card with the most memory free; then the node with the most CPUs."""

    def card_costs(self, view: View, need: Need) -> Array:
        return -view.free

    def node_costs(self, view: View, need: Need, chosen: Array) -> Array:
        costs: Array = -(view.free * chosen).sum(1) - 1e-9 * view.milli_cpus
        return costs
