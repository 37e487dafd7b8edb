"""What the scheduler and an agent say to each other.

The scheduler attaches, which gives it everything the agent knows, then polls for changes. After any
error it attaches again, so neither side depends on one message arriving, or arriving once.

The two may run different releases. Give each new field a default, rename none, and see `versions`.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, Protocol

from pydantic import PlainValidator, SkipValidation

from rayfleet.errors import FleetError
from rayfleet.protocol.catalog import NodeType
from rayfleet.protocol.survey_views import DriveView, ForeignContainerView
from rayfleet.protocol.views import DiskView, LimitInForce, PortView, Progress, SliceView, Usage
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.settings import FleetSettings
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.protocol.checks import Check
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.environments import EnvironmentClaim, EnvironmentOffer
from rayfleet_actors.protocol.sources import RemoteFile, SourcePage
from rayfleet_actors.protocol.terminals import WithTerminals
from rayfleet_actors.protocol.versions import AGENT_ABILITIES, PROTOCOL, Greeting
from rayfleet_actors.protocol.workers import WorkerOf, WorkerStatus, WorkersWish

CHUNK_BYTES = 4 * 2**20  # the most file or log data in one message

# The head has checked these, perhaps by another release's rules, so the receiver only loads them.
_SentSpec = Annotated[ActionSpec, PlainValidator(ActionSpec.from_store)]
_SentSettings = Annotated[FleetSettings, PlainValidator(FleetSettings.from_store)]
_SentNodeType = Annotated[NodeType, PlainValidator(NodeType.load)]


class AttemptKey(NamedTuple):
    action: str
    number: int


class StaleSession(FleetError):
    """The agent has restarted, or was attached to again, since this session began."""


@dataclass(frozen=True)
class AgentConfig:
    cluster: str
    node_id: str
    node_type: _SentNodeType
    settings: _SentSettings
    local_cloud: bool
    private_ip: str | None = None
    public_ip: str | None = None


@dataclass(frozen=True)
class Submitter:
    """Where an action was typed. A process on the local cloud inherits it."""

    folder: str | None = None
    path: str | None = None


@dataclass(frozen=True)
class Launch:
    """The order to start an attempt. Repeating it for the same key starts nothing."""

    key: AttemptKey
    spec: _SentSpec  # its kind is applied, and `auto` is replaced by a size
    slices: list[SliceView]
    cpus: float
    whole_cards: bool = False  # nobody shares its cards, so nothing is capped
    env: dict[str, str] = field(default_factory=dict)  # the fleet's additions, such as a group's ranks
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # variable to value; never to disk
    submitter: Submitter = Submitter()
    restore_outputs: bool = False  # an earlier attempt left some on the head
    same_container: bool = False  # restart the previous attempt's container, if it is still here
    replica: bool = False  # of a service: set PORT to a free port that the head can reach
    inputs: list[Input] = field(default_factory=list)
    snapshot: Snapshot | None = None  # the outputs to start with
    # The action's stored record. The agent keeps it unread, for a head that was restored without it.
    keepsake: str | None = field(default=None, repr=False)
    worker_of: WorkerOf | None = None  # then it joins that Ray cluster, instead of running a command
    user: str | None = None  # only their own actions get what is installed for it
    lease: bool = False  # then nothing is started, and Ray's workers join it


@dataclass(frozen=True)
class Orders:
    launch: list[Launch] = field(default_factory=list)
    # TERM, then KILL after its stop_grace. A key that is unknown ends at once, so a late launch never runs.
    stop: list[AttemptKey] = field(default_factory=list)
    # Ended and stored. Its files may go, but a repeated launch must still not run.
    forget: list[AttemptKey] = field(default_factory=list)
    # Its owner gives up the outputs that cannot be saved, so it need not wait for room.
    discard: list[AttemptKey] = field(default_factory=list)


Outcome = Literal[
    "exited",  # by itself, with any exit code
    "stopped",  # on an order
    "launch_failed",
    "node_fault",  # it could not start or go on, and its node is to blame
    "timeout",
    "overrun",  # held more than its slice
    "gpu_out_of_memory",  # failed, and its log ends with CUDA's complaint
    "out_of_memory",
    "unhealthy",
    "gpu_lost",
    "lost",  # gone without an exit code, as after a reboot
]
KNOWN_EARLY = ("lost", "node_fault", "gpu_lost")


@dataclass(frozen=True)
class AttemptStatus:
    key: AttemptKey
    # `ended` only once all that it started is gone, its outputs are on the head, and all of its log is in
    # this report or an earlier one.
    phase: Literal["starting", "running", "ended"]
    outcome: Outcome | None = None  # one of KNOWN_EARLY is told before the end, as saving may take minutes
    reason: str | None = None  # for people: a pull's progress, or the cause of an ending
    exit_code: int | None = None  # 127 for a missing command, 128 + N after signal N
    started_at: float | None = None
    ended_at: float | None = None
    usage: Usage = field(default_factory=Usage)
    peak: Usage = field(default_factory=Usage)
    used_by_card: dict[str, int] = field(default_factory=dict)  # MiB, by UUID
    gpu_limit: LimitInForce | None = None
    wanted_mib: int | None = None  # on one card, had the allocation that its hard limit refused been made
    container: str | None = None
    ports: list[PortView] = field(default_factory=list)  # a replica's PORT is first, at its private address
    healthy: bool | None = None
    progress: SkipValidation[Progress | None] = None  # as reported: a whole number stays one
    notices: list[str] = field(default_factory=list)
    unsaved_until: float | None = None  # while its last outputs cannot be saved: when they are given up
    kept_until: float | None = None  # while it is kept open after the failure that `outcome` tells of
    outputs_lost: bool = False  # it ended without its last outputs saved
    lease_variables: dict[str, str] = field(default_factory=dict)  # for Ray's workers, once a lease runs
    keepsake: str | None = field(default=None, repr=False)  # its launch's; only in the answer to `attach`


@dataclass(frozen=True)
class CardStatus:
    uuid: str
    index: int
    model: str
    capacity_mib: int  # allocatable
    simulated: bool = False
    used_mib: int | None = None
    foreign_mib: int | None = None
    utilization: float | None = None
    problem: str | None = None  # why it takes no work
    cuda_index: int | None = None  # its number under CUDA_DEVICE_ORDER=PCI_BUS_ID, where that is certain


@dataclass(frozen=True)
class NodeStatus:
    cpus: float
    memory_mib: int
    cards: list[CardStatus]
    used_cpus: float | None = None
    used_memory_mib: int | None = None
    disks: list[DiskView] = field(default_factory=list)
    architecture: str | None = None
    driver: str | None = None
    problem: str | None = None  # why it takes no new action for now, such as a full disk
    fault: str | None = None  # why it cannot be trusted, such as a process that does not die
    spot_notice: str | None = None
    data_room_mib: int | None = None  # what inputs could take, if the cache and all workspaces were empty
    cached: list[str] = field(
        default_factory=list
    )  # the `cache_key` of each input that it has, and its environments
    is_sharing: bool = False  # it is uploading an environment, and is kept until that ends
    protocol: int = PROTOCOL  # the one that its agent speaks
    abilities: tuple[str, ...] = AGENT_ABILITIES


@dataclass(frozen=True)
class Survey:
    """What a node has besides the fleet's work. It is large and changes slowly, so no sample carries it."""

    drives: list[DriveView]
    foreign_containers: list[ForeignContainerView] | None


@dataclass(frozen=True)
class LogChunk:
    key: AttemptKey
    offset: int  # in all that the attempt ever wrote; it jumps where rotation dropped bytes
    data: bytes


@dataclass(frozen=True)
class Report:
    attempts: list[AttemptStatus] = field(default_factory=list)
    logs: list[LogChunk] = field(default_factory=list)
    node: NodeStatus | None = None
    survey: Survey | None = None


@dataclass(frozen=True)
class StreamTarget:
    """A command to run beside an attempt, or one of its ports."""

    command: list[str] | None = None
    port: int | None = None
    ssh: bool = False  # an SSH server, in place of either


@dataclass(frozen=True)
class StreamData:
    out: bytes = b""
    err: bytes = b""
    closed: bool = False
    exit_code: int | None = None


class Agent(WithTerminals, Protocol):
    """A node's agent, or a pool that stands in for one. Calls of an older session raise StaleSession."""

    async def attach(self, session: str, log_offsets: dict[AttemptKey, int]) -> Report:
        """Begin a session: the node, and every attempt not yet forgotten. Logs resume at these offsets."""

    async def apply(self, session: str, orders: Orders) -> None:
        """Take orders, and return at once. What comes of them arrives by `poll`."""

    async def poll(self, session: str, wait: float) -> Report:
        """What has changed, as soon as anything has, or nothing after `wait` seconds.

        New log wakes it at once, a change of status within a moment, and samples about once a second.
        """

    async def open_stream(self, key: AttemptKey, target: StreamTarget) -> str:
        """Open a stream to an attempt, and return its name. One that nobody reads for a minute is closed."""

    async def write_stream(self, stream: str, data: bytes) -> None:
        """Send data down a stream. Empty data ends its input."""

    async def read_stream(self, stream: str, wait: float) -> StreamData: ...

    async def close_stream(self, stream: str) -> None: ...


class RemoteAgent(Agent, Protocol):
    """An agent in an actor of its own, which may run another release than the scheduler."""

    async def is_outdated(self, settings: _SentSettings) -> bool:
        """Whether it was started with other settings than these, or with other code than its node now has."""

    async def greet(self, scheduler: Greeting) -> Greeting:
        """Exchange protocol versions and abilities."""

    async def check_node(self) -> list[Check]:
        """Run `rayfleet doctor`'s checks on its node."""


class Head(Protocol):
    """What an agent asks of the scheduler. While that restarts, calls raise Unavailable."""

    async def find_tree(self, tree: str) -> str | None:
        """This and the next three are the calls of `rayfleet.storage.repository.Desk`."""

    async def offer_objects(self, sizes: dict[str, int]) -> dict[str, str]: ...

    async def locate_objects(self, objects: list[str]) -> dict[str, str]: ...

    async def commit_tree(self, manifest: str) -> None: ...

    async def save_snapshot(self, key: AttemptKey, snapshot: Snapshot) -> None:
        """Make a committed tree the action's outputs. When this returns, that outlives the head's process
        and, with a bucket, the head. A snapshot that is older than the saved one is passed over.
        """

    async def read_small_code(self, digest: str, most_bytes: int) -> bytes | None:
        """Give an uploaded folder's tar.gz whole, or None if it is for a transfer to fetch."""

    async def claim_environment(self, claim: EnvironmentClaim) -> EnvironmentOffer:
        """Ask for a stored environment, or for the turn to build it. Asking again keeps the turn."""

    async def release_environment(self, claim: EnvironmentClaim, for_all: bool) -> None:
        """End a turn that gave nothing to share. With `for_all`, no node waits for another for a while."""

    async def make_room_for_environment(self, size: int) -> None:
        """Have older environments go if need be, and never anything else. Raises NoRoom."""

    async def offer_environment_objects(self, sizes: dict[str, int]) -> dict[str, str]:
        """As `offer_objects`, but they take only free room, and give it up to any other upload."""

    async def commit_environment_tree(self, manifest: str) -> None:
        """As `commit_tree`, but the tree too gives its room up to any other upload."""

    async def keep_environment(self, claim: EnvironmentClaim, tree: str, for_its_type: bool) -> None:
        """Make a committed tree the environment, for all nodes or for those of the builder's type."""

    async def forget_environment(self, tree: str) -> None:
        """Report that a stored environment is missing or damaged."""

    async def list_source(self, url: str, keys: dict[str, str], cursor: str | None) -> SourcePage:
        """List a page of an s3:// or gs:// source. `keys` are the action's own variables for its bucket.

        A cursor is good once. After Unavailable, begin again without one.
        """

    async def sign_source(self, url: str, keys: dict[str, str], names: list[str]) -> list[str] | None:
        """Give a link to each of a source's files, or None if the head cannot sign any."""

    async def read_source(
        self, url: str, keys: dict[str, str], file: RemoteFile, offset: int, size: int
    ) -> bytes:
        """Read a part of a file that cannot be signed. Raises Conflict if it changed after its listing."""

    async def relay(
        self, key: AttemptKey, method: str, target: str, headers: dict[str, str], body: bytes
    ) -> tuple[int, dict[str, str], bytes]:
        """Answer a live attempt's request to the API, as its action's user: the status, headers and body."""

    async def set_workers(self, key: AttemptKey, wish: WorkersWish) -> list[WorkerStatus]:
        """Give an attempt's Ray cluster these workers and no others, and say how each stands.

        Raises Conflict once the attempt is over, and LimitExceeded for more live ones than `ray.workers`.
        """

    # The first release's agents call these.

    async def read_code(self, digest: str, offset: int) -> bytes:
        """Return a part of an uploaded folder's tar.gz, or nothing at its end."""

    async def read_outputs(self, action: str, offset: int) -> bytes:
        """Return a part of the tar of the action's latest outputs, or nothing at its end."""

    async def write_outputs(self, key: AttemptKey, offset: int, data: bytes, last: bool) -> None:
        """Send a tar in order from offset 0. The last part makes it the action's outputs."""
