"""What the planner is told and what it answers. Sizes are whole MiB; times are seconds."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

ALL_CARDS = -1

# Why a request waits. Users' programs match these words, so none is ever renamed.
WaitCode = Literal[
    "no_room",  # the running nodes are full or too small, and no limit keeps a new one away
    "node_starting",  # a node is on its way for it
    "quota",  # its project's quota of GPU memory is used up
    "max_workers",  # no room, and its types or the cluster are at max_workers
    "cost_cap",  # no room, and another node would pass max_hourly_cost
    "price_unknown",  # no room, and max_hourly_cost forbids a type without a price
    "cloud_shortage",  # no room, and the cloud cannot launch its type at present
    "faulty_nodes",  # no room, and its type is paused because its last nodes were faulty
    "card_unusable",  # no running node suits it, and one of them has a card that does not work
    "node_closed",  # it would fit on a node that takes nothing new
    "room_kept_for_another",  # it would fit in room that is kept for another request
    "room_kept_for_it",  # room is kept for it, where other actions have yet to end
    "preempting",  # the actions that were preempted for it are stopping
    "replacing_node",  # a node is emptying, so that the limits allow the type that it needs
    "about_to_start",  # there is room, which the next round gives it
    "placed",  # it has its place already
    "not_queued",  # the planner does not know it
]


class Dataset(NamedTuple):
    """Files that must be on an action's node. Actions that name the same key share one copy."""

    key: str
    mib: int  # 0 for an environment, whose size is not known, and which only draws the action to a node


@dataclass(frozen=True, slots=True)
class Need:
    """What an action takes and where it may run. `needs.need_of` makes one from an ActionSpec."""

    gpus: int = 0  # or ALL_CARDS
    gpu_mib: int | None = None  # on each card; None takes whole cards
    split: bool = False
    milli_cpus: int = 1000
    memory_mib: int = 0
    models: tuple[str, ...] = ()
    node: str | None = None  # a node's id, name or type
    spot: bool | None = None
    exclusive: bool = False  # whole cards, of which `gpu_mib` is only the least size
    most_mib: int | None = None  # on all its cards together: what a quota leaves
    data: tuple[Dataset, ...] = ()
    # NCCL refuses two ranks on one card. So a need that is `apart` shares none with another of its `team`.
    team: str | None = None
    apart: bool = False

    @property
    def whole(self) -> bool:
        return self.gpu_mib is None or self.exclusive


@dataclass(frozen=True, slots=True)
class Request:
    """An action as the planner sees it."""

    id: str
    need: Need
    submitted_at: float = 0.0  # its place in the queue, which it keeps when it is requeued
    project: str = "default"
    priority: int = 0
    preemptible: bool = False
    group: str | None = None  # placed requests with the same group are preempted together
    order: int = 0  # decides between those submitted at once; with 0, the order of `enqueue` does
    sweep: Hashable = None  # `Planner.resize` changes all queued requests of one sweep at once
    profile: str | None = None  # those of one profile are taken to keep a card as busy as each other
    returns: bool = True  # it is queued again after a preemption, so it can be moved
    in_cluster: bool = False  # a Ray cluster's head or worker, which may end only once more workers have room


@dataclass(frozen=True, slots=True)
class Card:
    uuid: str
    index: int
    model: str
    mib: int  # allocatable
    foreign_mib: int = 0  # used by processes that are not the fleet's
    unusable: str | None = None  # why


@dataclass(frozen=True, slots=True)
class Node:
    """A claimed node whose agent has reported."""

    id: str
    type: str
    cpus: float
    memory_mib: int
    cards: tuple[Card, ...] = ()
    name: str | None = None
    head: bool = False
    closed: str | None = None  # why it takes nothing new, to follow "it is": "about to be reclaimed"
    pinned: bool = False  # never released or emptied
    warm: bool = False  # not released or emptied for now, unless a limit keeps out a type that is needed
    stays_up: bool = False  # with or without actions, and not only for a time
    disk_mib: int | None = None  # what it has for data, were it empty; None if it does not say
    cached: frozenset[str] = frozenset()  # the keys of the datasets that it has


@dataclass(frozen=True, slots=True)
class Claim:
    """A node that has been asked for, and is not ready yet."""

    id: str
    type: str
    name: str | None = None  # someone asked for this very node, so it is never withdrawn


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a node of some type was measured to have."""

    card_mib: tuple[int, ...]
    memory_mib: int
    models: tuple[str, ...] = ()  # one a card, as the driver names them
    cpus: float | None = None


@dataclass(frozen=True, slots=True)
class Slice:
    """A share of one card."""

    uuid: str
    index: int
    mib: int


@dataclass(frozen=True, slots=True)
class Placement:
    """Start this action on this node, with these slices."""

    id: str
    node: str
    slices: tuple[Slice, ...]
    share: float  # of the node's bill
    whole_share: float  # the same, had it taken whole cards
    note: str | None = None  # for people: how busy neighbours bore on the choice, if they did


@dataclass(frozen=True, slots=True)
class Preemption:
    """Stop this action, release it, and enqueue it again without using a retry."""

    id: str
    reason: str


@dataclass(frozen=True, slots=True)
class Round:
    """What `Planner.place` has decided."""

    placements: list[Placement] = field(default_factory=list)  # a group's are adjacent, in its order
    preemptions: list[Preemption] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Purchase:
    """What `Planner.purchase` has decided."""

    claim: list[str] = field(default_factory=list)  # node types, one entry a node
    withdraw: list[str] = field(default_factory=list)  # claim ids
    release: list[str] = field(default_factory=list)  # node ids
    evict: list[Preemption] = field(default_factory=list)  # to be moved, so that their node can go


@dataclass(frozen=True, slots=True)
class Waiting:
    """Why a request waits: a code for programs, and a sentence for people."""

    code: WaitCode
    sentence: str
