"""The interface that every cloud implements, which is all that FleetProvider needs of one."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from rayfleet_provider.errors import BadConfig
from rayfleet_provider.node.shell import NodeShell
from rayfleet_provider.tags import CLUSTER_TAG
from rayfleet_provider.values import Config, Instance, Offering, State, Tags

__all__ = ["CLUSTER_TAG", "Cloud", "Config", "Instance", "Offering", "State", "Tags"]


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
        """Keep the settings, and make no call. `provider` is the cluster file's section of that name."""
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
        """Say what a machine of this `node_config` has and costs.

        It is called before `bootstrap`. A price that cannot be had is None, not an error.
        """

    def describe_type(self, cluster: Config, name: str) -> Offering:
        """Describe a node type. Override this where a type depends on more than its `node_config`."""
        return self.describe(cluster["available_node_types"][name]["node_config"])

    def zones(self, node_config: Config) -> Sequence[str]:
        """List the zones or subnets to try, best first. Only `launch` interprets them."""
        return ("default",)

    @abstractmethod
    def launch(self, node_config: Config, tags: Tags, count: int, *, zone: str, key: str) -> list[Instance]:
        """Start from one to `count` machines that bear `tags`, which include `CLUSTER_TAG`, from birth.

        `key` is a UUID. Repeating a call with the same key launches nothing more and returns the same
        machines. After any error but `Unreachable`, no machine of this call exists.
        """

    @abstractmethod
    def instances(self) -> list[Instance]:
        """List this cluster's machines that still exist, stopped ones too. Raises rather than omit one."""

    @abstractmethod
    def tag(self, instance_id: str, tags: Tags) -> None:
        """Add or replace these tags, and keep the others."""

    @abstractmethod
    def terminate(self, instance_ids: Sequence[str]) -> None:
        """End any number of machines for good, without waiting for the end. One that is gone is no error.

        All are tried before an error is raised.
        """

    def stop(self, instance_ids: Sequence[str]) -> None:
        """Stop machines that `can_stop`, and keep their disks. In all else it is like `terminate`."""
        raise BadConfig("This cloud cannot stop a machine; delete it instead.")

    def resume(self, instance_id: str) -> None:
        """Start a stopped machine. May raise `NoCapacity`, and then it stays stopped."""
        raise BadConfig("This cloud cannot start a stopped machine; add a new one instead.")

    def shell(self, instance: Instance) -> NodeShell:
        return NodeShell(self.provider, self.cluster_name, instance)

    def command_runner(self, instance: Instance, arguments: Config) -> Any | None:
        """Make a Ray `CommandRunnerInterface`, or return None for Ray's own over SSH and Docker.

        `arguments` are those of `NodeProvider.get_command_runner` by name, and `provider`. The instance
        may have no address yet: `arguments["provider"].instance(id)` gives its latest state.
        """
        return None
