"""What the tracker is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rayfleet.protocol.views import SliceView, Usage
from rayfleet_actors.protocol.messages import AttemptKey, NodeStatus


class Container(NamedTuple):
    id: str  # in full
    pid: int | None = None  # Docker's State.Pid; without it only the usual cgroup paths are tried


@dataclass(frozen=True)
class Watch:
    """One attempt to measure."""

    key: AttemptKey
    slices: Sequence[SliceView] = ()
    tag: int | None = None  # which its processes bear, unless it is a container
    containers: Sequence[Container] = ()
    whole_cards: bool = False
    peak: Usage = field(default_factory=Usage)  # known from before the agent restarted
    reserved_mib: int = 0  # of the node's memory
    is_lease: bool = False


@dataclass(frozen=True)
class Reading:
    usage: Usage
    peak: Usage
    used_by_card: dict[str, int]  # MiB by UUID; a card where nothing is known is left out
    gpu_lost: str | None = None  # the reason to end it with
    held_mib: int | None = None  # of the node's memory; measured only when that may matter


@dataclass(frozen=True)
class Sample:
    node: NodeStatus
    attempts: dict[AttemptKey, Reading]
    shortfall_mib: int = 0  # see `memory.shortfall`
