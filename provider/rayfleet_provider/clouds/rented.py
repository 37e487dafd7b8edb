"""What the clouds that rent machines over an API have in common."""

import difflib
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, TypeVar

from rayfleet.specs.cluster import Problems
from rayfleet.specs.fields import FieldPath
from rayfleet_provider.cloud import CLUSTER_TAG, Cloud, Config, Instance
from rayfleet_provider.errors import CloudError, InstanceNotFound
from rayfleet_provider.retry import Retry

T = TypeVar("T")

_LAG_SECONDS = 300  # how long a cloud may deny that a new machine exists


class RentedCloud(Cloud):
    """Retries and counts calls, and acts only on machines that it has seen to be this cluster's."""

    retry: ClassVar[Retry] = Retry()
    power_off: ClassVar[tuple[str, ...]] = ("sudo", "-n", "shutdown", "-h", "now")

    def __init__(self, provider: Config, cluster_name: str) -> None:
        super().__init__(provider, cluster_name)
        self._lock = threading.Lock()
        self._seen: dict[str, Instance] = {}
        self._launched: dict[str, tuple[float, Instance]] = {}

    def send(self, operation: str, attempt: Callable[[], T], retry: Retry | None = None) -> T:
        """Make one API call under the retry policy."""

        def counted() -> T:
            with self._lock:
                self.calls[operation] += 1
            try:
                return attempt()
            except CloudError as error:
                raise self.counted(error) from error.__cause__

        return (retry or self.retry).call(counted)

    def counted(self, error: CloudError) -> CloudError:
        with self._lock:
            self.errors[error.kind] += 1
        return error

    @abstractmethod
    def _list(self) -> Iterable[Instance]:
        """List at least all of this cluster's machines."""

    def instances(self) -> list[Instance]:
        found = {each.id: each for each in self._list() if each.tags.get(CLUSTER_TAG) == self.cluster_name}
        with self._lock:
            self._seen = found
            self._launched = {name: entry for name, entry in self._launched.items() if self._is_new(name)}
        return list(found.values())

    def _remember(self, launched: list[Instance]) -> list[Instance]:
        with self._lock:
            self._launched |= {each.id: (self.retry.clock(), each) for each in launched}
        return launched

    def _is_new(self, instance_id: str) -> bool:
        entry = self._launched.get(instance_id)
        return entry is not None and self.retry.clock() - entry[0] < _LAG_SECONDS

    def _ours(self, instance_ids: Sequence[str]) -> list[Instance]:
        """Pick out this cluster's machines. The others are gone, or were never ours."""

        def known() -> dict[str, Instance]:
            with self._lock:
                return {name: each for name, (_, each) in self._launched.items()} | self._seen

        ours = known()
        if set(instance_ids) - ours.keys():
            self.instances()
            ours = known()
        return [ours[name] for name in dict.fromkeys(instance_ids) if name in ours]

    def _our(self, instance_id: str) -> Instance:
        found = self._ours([instance_id])
        if not found:
            raise InstanceNotFound(f"The cluster {self.cluster_name!r} has no machine {instance_id}.")
        return found[0]


def node_configs(cluster: Config) -> Iterator[tuple[FieldPath, Config]]:
    """Yield each node type's `node_config` and its place in the file, as far as the file has that shape."""
    types = cluster.get("available_node_types")
    if not isinstance(types, Mapping):
        return
    for name, node_type in types.items():
        node_config = node_type.get("node_config") if isinstance(node_type, Mapping) else None
        if isinstance(node_config, dict):
            yield ("available_node_types", name, "node_config"), node_config


def provider_problems(provider: Config, *own_keys: str) -> Problems:
    """Check the `provider` section. Ray allows any key there, so only a likely misspelling is refused."""
    known = ["region", "availability_zone", "use_internal_ips", "cache_stopped_nodes", "fleet", *own_keys]
    for key in provider:
        close = difflib.get_close_matches(str(key)[:100].lower(), known, n=1, cutoff=0.8)
        if close and key not in known:
            yield ("provider", key), f"unknown field; did you mean {close[0]!r}?"
    if provider.get("disable_node_updaters"):
        yield ("provider", "disable_node_updaters"), "would keep rayfleet off the workers; remove it"
    if not isinstance(provider.get("availability_zone", ""), str):
        yield ("provider", "availability_zone"), "should be one text, with commas between several zones"


def listed_zones(provider: Config) -> list[str]:
    """List the file's zones, which Ray takes as one text with commas."""
    zones = provider.get("availability_zone")
    return [zone.strip() for zone in zones.split(",") if zone.strip()] if isinstance(zones, str) else []
