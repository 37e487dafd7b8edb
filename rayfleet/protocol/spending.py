"""What `max_hourly_cost` allows. The provider asks before every launch; the planner counts the same money.

`billed` always counts, by type, the workers that are not stopped. The head is counted here.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from rayfleet.protocol.catalog import NodeType

_ROUNDING = 1e-9  # so that three machines at $0.10 fit a cap of $0.30


@dataclass(frozen=True)
class Allowance:
    count: int
    refusal: str | None = None  # why no more are allowed, if more were wanted


def hourly_cost(catalog: Mapping[str, NodeType], billed: Mapping[str, int]) -> float:
    """Add up the head and the workers. A price that is unknown counts as nothing."""
    return sum((type.price or 0.0) * (billed.get(name, 0) + type.head) for name, type in catalog.items())


def allowance(
    catalog: Mapping[str, NodeType], cap: float | None, billed: Mapping[str, int], name: str, wanted: int
) -> Allowance:
    """Say how many of the `wanted` workers of a type may be started."""
    if cap is None:
        return Allowance(wanted)
    counts = Counter(billed)
    for granted in range(wanted):
        if refusal := _refusal(catalog, cap, counts, name):
            return Allowance(granted, refusal)
        counts[name] += 1
    return Allowance(wanted)


def _refusal(catalog: Mapping[str, NodeType], cap: float, billed: Counter[str], name: str) -> str | None:
    type = catalog.get(name)
    if type is None or type.price is None:
        return f"Type {name} has no known price, which max_hourly_cost requires. Add it to fleet.prices."
    if billed[name] >= type.min_workers:
        # The money for every type's min_workers is spoken for, whether or not they are there yet.
        billed = billed | _min_workers(catalog)
    total = hourly_cost(catalog, billed) + type.price
    if type.price == 0 or total <= cap + _ROUNDING:
        return None
    return (
        f"A new node of type {name} would bring the cluster to ${total:.2f} an hour, "
        f"over its max_hourly_cost of ${cap:.2f}. Delete a node, or raise that in the cluster file."
    )


def _min_workers(catalog: Mapping[str, NodeType]) -> Counter[str]:
    return Counter({name: type.min_workers for name, type in catalog.items() if not type.head})


def affordable_min_workers(catalog: Mapping[str, NodeType], cap: float | None) -> dict[str, int]:
    """Lower each worker type's `min_workers` to what the cap allows. The cheapest types are served first."""
    asked = _min_workers(catalog)
    granted: dict[str, int] = {}
    for name in sorted(asked, key=lambda name: catalog[name].price or 0.0):
        granted[name] = allowance(catalog, cap, granted, name, asked[name]).count
    return granted
