"""What the scheduler reports, as JSON. Times are Unix seconds, and an unknown value is null.

Plain dictionaries, so that a command that only reports loads no validation library.
"""

from typing import Any, Literal

from typing_extensions import TypedDict

from rayfleet.protocol.survey_views import DriveView, ForeignContainerView

State = Literal["pending", "starting", "running", "succeeded", "failed", "stopped"]
LIVE_STATES: tuple[State, ...] = ("pending", "starting", "running")
ENDED_STATES: tuple[State, ...] = ("succeeded", "failed", "stopped")
NodeState = Literal["starting", "ready", "closed", "draining", "unreachable", "releasing", "stopped", "ray"]
LimitInForce = Literal["driver", "preload", "soft"]  # what holds an attempt to its slice

# Users' programs match the words below, so none is ever renamed.
WaitingCode = Literal[
    "submitted",  # just accepted
    "dependency",  # an action in its `after` has yet to succeed
    "group",  # another member of its group is not ready
    "retry_pause",  # the pause before its next attempt
    "taking_over",  # a restored head waits for its workers to report
    "shutting_down",  # `down` is under way
    # The planner's, which `rayfleet.planning.model.WaitCode` explains.
    "no_room",
    "node_starting",
    "quota",
    "max_workers",
    "cost_cap",
    "price_unknown",
    "cloud_shortage",
    "faulty_nodes",
    "card_unusable",
    "node_closed",
    "room_kept_for_another",
    "room_kept_for_it",
    "preempting",
    "replacing_node",
    "about_to_start",
    "placed",
    "not_queued",
]
EndingCode = Literal[
    # What became of its command.
    "completed",
    "command_failed",
    "launch_failed",
    "outputs_not_saved",
    "timeout",
    "overrun",
    "gpu_out_of_memory",
    "out_of_memory",
    "unhealthy",
    # What became of its place.
    "gpu_lost",
    "attempt_lost",  # gone without an exit code, as after a reboot
    "node_lost",
    "node_fault",  # its node could not run it
    "too_many_losses",  # it was lost again and again, so it may be what kills its nodes
    "spot_reclaimed",
    "node_drained",  # a user drained, stopped, restarted or deleted the node
    "node_outdated",  # its agent lacks an ability
    "preempted",
    "consolidated",  # moved so that a node could be given back
    # What its owner did.
    "stop_requested",
    "restart_requested",
    "replica_retired",
    "lease_expired",
    "cluster_shut_down",
    # What became of other actions.
    "dependency_failed",
    "dependency_stopped",
    "group_member_failed",
    "group_member_stopped",
    "group_restarted",
    "parent_ended",  # it was a worker of an attempt's Ray cluster
    "worker_retired",  # that cluster no longer needs it
    "workers_failed",  # its own Ray workers failed again and again
    # Why it cannot start.
    "impossible",
    "node_gone",
    "pool_removed",
    "secret_unavailable",
    "input_gone",
    "unreadable_record",
    "unknown",  # it ended under the first release, whose sentence does not tell why
]
ReasonCode = Literal[WaitingCode, EndingCode]


class SliceView(TypedDict):
    uuid: str
    index: int
    memory_mib: int


class Usage(TypedDict, total=False):
    cpus: float | None  # cores in use
    memory_mib: int | None
    gpu_memory_mib: int | None  # over all of its cards
    card_memory_mib: int | None  # on the card where it uses most
    gpu_utilization: float | None  # percent
    gpu_utilization_of: Literal["action", "card"] | None


class PortView(TypedDict):
    port: int  # as the action sees it
    host_port: int
    address: str  # host:port: public, else private, else loopback, as far as the port is open


class Progress(TypedDict, total=False):
    step: int | None
    message: str | None
    metrics: dict[str, float]
    # The metrics that JSON has no number for. They are apart, as older clients take all others for numbers.
    not_finite: dict[str, Literal["NaN", "Infinity", "-Infinity"]]


class SavedView(TypedDict):
    """An action's latest saved outputs."""

    tree: str
    at: float  # when the files were in this state
    attempt: int  # that saved them, or 0 if they came by `resume_from`
    bytes: int
    files: int
    unasked: bool  # it kept no outputs, so these are the files that it made


class LossView(TypedDict):
    """The work of an attempt between its last saved outputs and its end."""

    seconds: float
    cost: float | None


class AttemptView(TypedDict):
    attempt: int
    node: str
    gpus: list[SliceView]
    placed_at: float
    started_at: float | None
    ended_at: float | None
    exit_code: int | None
    reason: str | None
    reason_code: EndingCode | None  # once it has ended, or is being stopped
    lost: LossView | None  # if it ended without saving its last outputs


class NeighbourView(TypedDict):
    action: str
    name: str | None


class SlowedView(TypedDict):
    """Why a running action is slower than it would be on a card of its own."""

    since: float
    neighbours: list[NeighbourView]
    foreign: bool  # a process that is not the fleet's is on the card too
    gets: int | None  # percent of the card's time, in tens; null where the driver gives only the card's
    wants: int | None  # the same, as measured when it or its profile was not held back
    sentence: str
    advice: str


class PartView(TypedDict):
    """An action that is part of another: a worker of its Ray cluster, or a further rank of its `nodes`."""

    id: str
    role: str
    state: State
    reason: str | None
    reason_code: ReasonCode | None
    exit_code: int | None
    node: str | None
    gpus: list[SliceView]
    usage: Usage
    peak: Usage
    kept_until: float | None


class ActionView(TypedDict):
    id: str
    name: str | None
    project: str | None
    labels: dict[str, str]
    user: str | None
    service: str | None
    lease: bool
    parent: str | None  # the action of which it is part
    role: str | None  # such as `worker 3` or `rank 0`
    parts: list[PartView]  # of its workers, the live ones and the 20 that ended last
    state: State
    reason: str | None  # while pending, what it waits for
    reason_code: ReasonCode | None  # null only while it starts or runs undisturbed
    attempt: int  # from 1
    exit_code: int | None  # 128 + N after signal N
    node: str | None
    gpus: list[SliceView]
    gpu_limit: LimitInForce | None  # null until it has started, and on whole cards
    simulated: bool
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    usage: Usage
    peak: Usage
    cost: float | None  # dollars, over all attempts and parts
    advice: str | None
    slowed: SlowedView | None
    notices: list[str]
    container: str | None
    ports: list[PortView]
    healthy: bool | None
    progress: Progress | None
    has_outputs: bool
    saved: SavedView | None
    unsaved_until: float | None  # while its node is kept for outputs that cannot be saved
    kept_until: float | None  # while a failed attempt is kept open by `keep_on_failure`
    attempts: list[AttemptView]  # the latest 20
    spec: dict[str, Any]


class HolderView(TypedDict):
    action: str
    name: str | None
    reserved_mib: int
    used_mib: int | None


class CardView(TypedDict):
    uuid: str
    index: int
    model: str
    simulated: bool
    total_mib: int  # allocatable
    reserved_mib: int
    used_mib: int | None
    foreign_mib: int | None  # used by processes that are not the fleet's
    utilization: float | None
    problem: str | None
    slices: list[HolderView]


class DiskView(TypedDict):
    path: str
    total_mib: int
    free_mib: int


class NodeView(TypedDict):
    id: str  # the cloud's; an added node that has no machine yet shows a provisional one
    name: str | None
    type: str
    head: bool
    state: NodeState  # `ray`: not claimed by the fleet, so free for plain Ray work
    reason: str | None
    spot: bool
    price: float | None
    private_ip: str | None
    public_ip: str | None
    since: float | None
    keep_until: float | None
    actions: int
    cpus: float | None
    reserved_cpus: float
    used_cpus: float | None
    memory_mib: int | None
    reserved_memory_mib: int
    used_memory_mib: int | None
    architecture: str | None
    driver: str | None
    protocol: int | None  # the one that its agent speaks
    disks: list[DiskView]  # those that the fleet writes to
    gpus: list[CardView]
    drives: list[DriveView] | None  # all that are mounted
    foreign_containers: list[ForeignContainerView] | None


class CardOfferView(TypedDict):
    model: str
    memory_mib: int | None


class NodeTypeView(TypedDict):
    name: str
    head: bool
    cpus: float
    memory_mib: int | None
    gpus: list[CardOfferView]
    simulated: bool
    price: float | None
    spot: bool
    nodes: int
    max_workers: int
    available: bool
    reason: str | None


class DryRunView(TypedDict):
    launches: dict[str, int]  # by node type
    hourly_cost: float | None  # of those launches
    start_now: int  # actions that fit on nodes that are up
    waiting: list[str]  # why each of those that would still wait does


class CostLine(TypedDict):
    key: str
    dollars: float | None
    whole_card_dollars: float | None


class CostView(TypedDict):
    by: str
    lines: list[CostLine]  # with one for idle time; they add up to the total
    total: float
    whole_card_total: float
    unpriced_types: list[str]  # their time is in no figure
    hourly_now: float


class SampleView(TypedDict):
    at: float
    usage: Usage


class EventView(TypedDict):
    version: int
    number: int  # rises, and is never reused
    at: float
    cluster: str
    type: str  # action.state, node.state, ...
    subject: str  # the id of the action or node
    data: dict[str, Any]


class LeaseView(TypedDict):
    """What `lease.options` is made from."""

    action: ActionView
    claim: str | None  # once granted, the name of the node's placement group in the fleet's namespace
    claim_id: str | None  # and its id, in hex
    cuda_indexes: list[int] | None  # of its cards, if CUDA_VISIBLE_DEVICES is to have those and not UUIDs
    variables: dict[str, str]  # once granted, those that keep a Ray worker to the slice
