"""The little that FleetProvider needs of a cloud."""

import enum
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rayfleet.protocol.catalog import CardOffer, NoticeSource
from rayfleet_provider.errors import BadConfig
from rayfleet_provider.node.shell import NodeShell

Config = dict[str, Any]  # a cluster file, or a part of one
Tags = Mapping[str, str]

CLUSTER_TAG = "ray-cluster-name"


class State(enum.Enum):
    PENDING = "pending"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"  # keeps its disk, and can be resumed
    DEAD = "dead"  # exists but can never run again, like a preempted TPU; the provider terminates it
    ENDING = "ending"  # the cloud has accepted its termination


@dataclass(frozen=True)
class Instance:
    """One machine, or one TPU slice. Its id is never used again."""

    id: str
    state: State
    tags: Tags
    private_ip: str | None = None
    public_ip: str | None = None
    zone: str | None = None
    launched_at: float | None = None  # its latest start, in seconds since the epoch
    can_stop: bool = True  # false for spot machines and TPUs, which are terminated instead
    hosts: tuple[tuple[str | None, str | None], ...] = ()  # of a slice: each host's private and public IP


@dataclass(frozen=True)
class Offering:
    """What a `node_config` gives. Whatever the cloud cannot tell is None."""

    cpus: float | None = None
    memory_mib: int | None = None
    cards: tuple[CardOffer, ...] = ()
    price: float | None = None  # dollars an hour
    spot: bool = False
    simulated: bool = False
    claimable: bool = True
    notice: NoticeSource | None = None
    resources: Mapping[str, int] = field(default_factory=dict)  # for Ray, besides CPU, GPU and memory


class Cloud(ABC):
    """One cluster's machines in one cloud.

    Every method may be called from several threads at once, returns within a bounded time, does its own
    retries, and raises only `CloudError`. None touches a machine whose `CLUSTER_TAG` is not this cluster's.
    The provider caches listings and hides their lag, so a cloud need not.
    """

    # False for machines that live on after their node, which is then ended at once and never powered off.
    rented: ClassVar[bool] = True
    # False where the nodes run this machine's own installation.
    needs_installation: ClassVar[bool] = True
    # Whether stopped workers are kept for reuse when the file has no `cache_stopped_nodes`.
    caches_stopped_nodes: ClassVar[bool] = False
    # What a worker that has lost its head runs, as the SSH user, to end its billing. Empty: it never does.
    power_off: ClassVar[tuple[str, ...]] = ()

    def __init__(self, provider: Config, cluster_name: str) -> None:
        """Makes no call; `provider` is the cluster file's section of that name."""
        self.provider = provider
        self.cluster_name = cluster_name
        self.calls: Counter[str] = Counter()  # requests sent, by operation
        self.errors: Counter[str] = Counter()  # by `CloudError.kind`, retried ones included

    @classmethod  # noqa: B027
    def check(cls, cluster: Config) -> None:
        """Raise `InvalidFields` for what this cloud would refuse in a cluster file. Makes no call."""

    @classmethod  # noqa: B027
    def outline(cls, cluster: Config) -> None:
        """Copy into `provider` whatever this cloud needs of the rest of the file. Makes no call."""

    def bootstrap(self, cluster: Config) -> Config:
        """Create keys, roles and networks, and name them in the file. Runs on the user's machine."""
        return cluster

    def prepare_for_head(self, cluster: Config) -> Config:
        """Drop from the head's copy of the file what only makes sense on the user's machine."""
        return cluster

    @abstractmethod
    def describe(self, node_config: Config) -> Offering:
        """Called before `bootstrap`. A price that cannot be had is None, not an error."""

    def describe_type(self, cluster: Config, name: str) -> Offering:
        """For a cloud in which a type depends on more of the file than its `node_config`."""
        return self.describe(cluster["available_node_types"][name]["node_config"])

    def zones(self, node_config: Config) -> Sequence[str]:
        """The zones or subnets to try, best first. Only `launch` interprets them."""
        return ("default",)

    @abstractmethod
    def launch(self, node_config: Config, tags: Tags, count: int, *, zone: str, key: str) -> list[Instance]:
        """Start from one to `count` machines that bear `tags`, which hold `CLUSTER_TAG`, from birth.

        `key` is a UUID. Repeating a call with the same key launches nothing more and returns the same
        machines. After any error but `Unreachable`, no machine of this call exists.
        """

    @abstractmethod
    def instances(self) -> list[Instance]:
        """All of this cluster's machines that still exist, stopped ones too. Raises rather than omit one."""

    @abstractmethod
    def tag(self, instance_id: str, tags: Tags) -> None:
        """Add or replace these tags, and keep the others."""

    @abstractmethod
    def terminate(self, instance_ids: Sequence[str]) -> None:
        """End any number of machines for good, without waiting for the end. One that is gone is no error.

        All are tried before an error is raised.
        """

    def stop(self, instance_ids: Sequence[str]) -> None:
        """Like `terminate`, but keeps the disks. Only for machines that `can_stop`."""
        raise BadConfig("This cloud cannot stop a machine; delete it instead.")

    def resume(self, instance_id: str) -> None:
        """Start a stopped machine. May raise `NoCapacity`, and then it stays stopped."""
        raise BadConfig("This cloud cannot start a stopped machine; add a new one instead.")

    def shell(self, instance: Instance) -> NodeShell:
        return NodeShell(self.provider, self.cluster_name, instance)

    def command_runner(self, instance: Instance, arguments: Config) -> Any | None:
        """A Ray `CommandRunnerInterface`, or None for Ray's own over SSH and Docker.

        `arguments` are those of `NodeProvider.get_command_runner` by name, and `provider`. The instance
        may have no address yet: `arguments["provider"].instance(id)` gives its latest state.
        """
        return None
