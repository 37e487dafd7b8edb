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


def pause_after(pauses: int) -> float:
    """Give the seconds of a type's first, second or later pause in a row."""
    doublings = min(pauses - 1, 10)
    return min(FIRST_PAUSE * 2.0**doublings, _LONGEST_PAUSE)


@dataclass(slots=True)
class Streak:
    """A type's faulty nodes since its last sound one. While paused, it is rented only for what they had."""

    node: Node  # the latest
    fault: str
    paused_until: float | None = None
    pauses: int = 0
    repeated: bool = False

    def extend(self, node: Node, fault: str, now: float) -> None:
        self.node = node
        self.fault = fault
        self.repeated = True
        if self.paused_until is None:  # else it was on its way already, or rented for what does work
            self.pauses += 1
            self.paused_until = now + pause_after(self.pauses)
