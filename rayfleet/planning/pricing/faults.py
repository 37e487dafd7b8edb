"""Nodes that come without all their cards.

One is bad luck. More in a row point to the type's image, so the type is paused, for twice as long each time.
"""

from dataclasses import dataclass

from rayfleet.planning.model import Node

GRACE = 300.0  # seconds from its arrival: an image may install its driver after it boots
FIRST_PAUSE = 900.0
_LONGEST_PAUSE = 86400.0


def fault_of(node: Node, expected_cards: int) -> str | None:
    """Say what is wrong with a node's cards, if anything."""
    for card in node.cards:
        if card.unusable or card.mib <= 0:
            return f"card {card.index} unusable: {card.unusable or 'it reports no memory'}"
    if len(node.cards) < expected_cards:
        return f"{len(node.cards)} of {expected_cards} cards"
    return None


@dataclass(slots=True)
class Streak:
    """A type's faulty nodes since its last sound one. While paused, it is rented only for what they had."""

    node: Node  # the latest
    fault: str
    paused_until: float | None = None
    next_pause: float = FIRST_PAUSE
    repeated: bool = False

    def extend(self, node: Node, fault: str, now: float) -> None:
        self.node = node
        self.fault = fault
        self.repeated = True
        if self.paused_until is None:  # else it was on its way already, or rented for what does work
            self.paused_until = now + self.next_pause
            self.next_pause = min(2 * self.next_pause, _LONGEST_PAUSE)
