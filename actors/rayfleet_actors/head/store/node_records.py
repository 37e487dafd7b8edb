"""What is stored of a node. As in `records`, a new field with a default needs no migration."""

from dataclasses import dataclass
from typing import Any, Literal

from rayfleet_actors.head.store.record_fields import checked, fields_of

Phase = Literal["claiming", "joining", "ready", "draining", "stopping", "stopped", "terminating"]
Leaving = Literal["drain", "stop", "restart", "delete"]

IN_SERVICE: tuple[Phase, ...] = ("joining", "ready", "draining")  # it has a claim, and an agent in it
_FOR_DISPLAY = {"cause", "detail"}


@dataclass(frozen=True, slots=True)
class NodeRecord:
    """One node of the fleet, from its claim until it is given back."""

    key: str
    type: str
    claim: str
    since: float  # when it entered its phase; the phases in service count as one
    phase: Phase = "claiming"
    cause: str | None = None  # the trigger, in the table of transitions, that explains its phase
    detail: str | None = None  # fills the gap in that trigger's sentence, as with the cloud's own words
    claimed_at: float = 0.0
    machine: str | None = None
    hardware: str | None = None  # what its type offered when it was bound
    ip: str | None = None
    name: str | None = None
    kept: bool = False  # added by a user, so not released when empty
    keep_until: float | None = None
    keep_idle: float | None = None
    warm_until: float | None = None  # it is not given back as idle before then
    warm_for: str | None = None  # the action whose `keep_warm` that is
    leaving: Leaving | None = None  # what happens once it is empty
    overdue: bool = False  # the cloud has not confirmed its stop or its end in time

    @property
    def in_service(self) -> bool:
        return self.phase in IN_SERVICE

    def dump(self) -> dict[str, Any]:
        return fields_of(self)

    @classmethod
    def load(cls, stored: object) -> "NodeRecord":
        """Read a stored node. Raises ValueError if it cannot be read."""
        node = checked(cls, stored, _FOR_DISPLAY)
        if node.in_service and node.machine is None:
            raise ValueError(f"it is {node.phase}, but has no machine")
        if node.phase == "draining" and node.leaving is None:
            raise ValueError("it is draining, but does not say what follows")
        if node.phase in ("claiming", "joining", "ready") and node.leaving:
            raise ValueError(f"it is {node.phase}, but also about to {node.leaving}")
        return node
