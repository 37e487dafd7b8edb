"""Decides who holds more memory than they reserved, and who goes when the node runs short.

It reads no clock and does no I/O. What an attempt *holds* leaves out files that the kernel could drop.
"""

from collections.abc import Mapping, Sequence

from rayfleet.specs.units import format_mib
from rayfleet_actors.agent.tracker.model import Watch
from rayfleet_actors.protocol.messages import AttemptKey

_FAR_OVER = 1.25
_LEAST_EXCESS_MIB = 128


def is_far_over(mib: int | None, reserved_mib: int) -> bool:
    """Whether this much deserves a notice. An action that reserved nothing has promised nothing."""
    if not (mib and reserved_mib):
        return False
    return mib > max(reserved_mib * _FAR_OVER, reserved_mib + _LEAST_EXCESS_MIB)


def shortfall(total_mib: int, available_mib: int, threshold: float) -> int:
    """Give the MiB that would bring a node that is short back under its threshold, or else 0.

    It is short once half of what the threshold leaves is gone too.
    """
    spare_mib = total_mib * (1 - threshold)
    return round(spare_mib - available_mib) if available_mib < spare_mib / 2 else 0


def furthest_over(
    watches: Sequence[Watch], held: Mapping[AttemptKey, int], shortfall_mib: int
) -> tuple[AttemptKey, str] | None:
    """Choose the attempt to stop, and give the reason. None goes for a shortage that others have caused."""
    excess = {watch.key: max(0, held.get(watch.key, 0) - watch.reserved_mib) for watch in watches}
    if not shortfall_mib or sum(excess.values()) < shortfall_mib:
        return None
    worst = max(watches, key=lambda watch: excess[watch.key])
    return worst.key, f"its node ran short of memory, and {described(held[worst.key], worst.reserved_mib)}"


def described(held_mib: int, reserved_mib: int) -> str:
    if not reserved_mib:
        return f"it held {format_mib(held_mib)} but reserved none; set memory"
    return f"it held {format_mib(held_mib)} but reserved {format_mib(reserved_mib)}; raise memory"
