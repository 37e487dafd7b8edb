"""What the head of an action's Ray cluster and the scheduler say about its workers."""

from dataclasses import dataclass, field

from rayfleet.protocol.views import State


@dataclass(frozen=True)
class WantedWorker:
    number: int  # chosen by the cluster's head, and never used again in one attempt
    apart: bool = False  # on a card that no other worker of this cluster has


@dataclass(frozen=True)
class WorkersWish:
    """All the workers that a cluster wants now. Those that it no longer names are stopped."""

    address: str  # where they join it, as HOST:PORT
    workers: list[WantedWorker] = field(default_factory=list)


@dataclass(frozen=True)
class WorkerStatus:
    number: int
    action: str
    state: State
    reason: str | None = None


@dataclass(frozen=True)
class WorkerOf:
    """Tells an agent that an attempt is a worker of another action's Ray cluster."""

    action: str
    address: str
    number: int
