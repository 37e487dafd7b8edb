"""Compute Engine and Cloud TPU behind the Cloud protocol."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rayfleet.specs.fields import InvalidFields
from rayfleet_provider.cloud import CLUSTER_TAG, Config, Instance, Offering, State, Tags
from rayfleet_provider.clouds.gcp import bodies, bootstrap, check, offerings
from rayfleet_provider.clouds.gcp.api import Api
from rayfleet_provider.clouds.gcp.machines import Tpus, Vms, can_stop
from rayfleet_provider.clouds.gcp.slices import SliceRunner
from rayfleet_provider.clouds.rented import RentedCloud, listed_zones
from rayfleet_provider.errors import BadConfig, CloudError, InstanceNotFound, Unreachable, try_all
from rayfleet_provider.retry import Retry

_DELETE_SECONDS = 300  # after which a machine that is still there is deleted again
_THREADS = 8
# A TPU is billed until it is deleted, and so is a stopped VM's disk. A machine with no right to delete
# itself shuts down instead.
_POWER_OFF = f"""
ask() {{
  curl -sf -m 10 --noproxy '*' -H 'Metadata-Flavor: Google' \\
    "http://${{GCE_METADATA_HOST:-metadata.google.internal}}/computeMetadata/v1/instance/$1"
}}
url=$(ask attributes/{bodies.SELF_KEY}) &&
  token=$(ask service-accounts/default/token | sed 's/.*"access_token": *"\\([^"]*\\)".*/\\1/') &&
  curl -sf -m 60 --retry 5 -o /dev/null -X DELETE -H "Authorization: Bearer $token" "$url" ||
  {" ".join(RentedCloud.power_off)}
"""


class GcpCloud(RentedCloud):
    power_off = ("sh", "-c", _POWER_OFF)

    def __init__(self, provider: Config, cluster_name: str) -> None:
        super().__init__(provider, cluster_name)
        self._api = Api(self)
        self._vms = Vms(self._api)
        self._tpus = Tpus(self._api)
        self._tpu_zones = frozenset(provider.get(bootstrap.TPU_ZONES_KEY, ()))
        self._looked_for_tpus = bool(self._tpu_zones)
        self._deleted: dict[str, float] = {}

    @classmethod
    def check(cls, cluster: Config) -> None:
        if problems := list(check.problems(cluster)):
            raise InvalidFields(problems)

    def bootstrap(self, cluster: Config) -> Config:
        return bootstrap.bootstrap(self._api, cluster)

    def prepare_for_head(self, cluster: Config) -> Config:
        provider = dict(cluster["provider"])
        if provider.get("gcp_credentials", {}).get("type") == "credentials_token":
            del provider["gcp_credentials"]  # it expires within the hour; the head has a service account
        return cluster | {"provider": provider}

    def describe(self, node_config: Config) -> Offering:
        return offerings.describe(self._api, node_config)

    def zones(self, node_config: Config) -> Sequence[str]:
        with_tpus = self.provider.get(bootstrap.TPU_ZONES_KEY) if bodies.is_tpu(node_config) else None
        return with_tpus or listed_zones(self.provider)

    def launch(self, node_config: Config, tags: Tags, count: int, *, zone: str, key: str) -> list[Instance]:
        kind = self._tpus if bodies.is_tpu(node_config) else self._vms
        if kind is self._tpus:
            with self._lock:
                self._tpu_zones |= {zone}
        begun: dict[str, Config | None] = {}
        errors = []
        try:
            for index in range(count):
                name = bodies.machine_name(tags, key, index, kind.suffix)
                begun[name] = kind.begin(node_config, tags, name, zone, bodies.request_id(key, index))
        except CloudError as error:
            errors.append(error)
        ready, failures = _settle(kind, begun, zone)
        errors += failures
        labels = {**node_config.get("labels", {}), **tags}
        stoppable = can_stop(node_config)
        made = [Instance(name, State.PENDING, labels, zone=zone, can_stop=stoppable) for name in ready]
        self._remember(made)
        if errors and (not made or isinstance(errors[0], Unreachable)):
            raise errors[0]
        return made

    def _list(self) -> Iterator[Instance]:
        if not self._looked_for_tpus:
            self._look_for_stray_tpus()
        found = list(self._vms.listing())
        for zone in self._tpu_zones:
            found += self._tpus.listing(zone)
        with self._lock:
            exist = {each.id for each in found} | self._launched.keys()
            self._deleted = {name: when for name, when in self._deleted.items() if name in exist}
        return map(self._marked_if_deleted, found)

    def _marked_if_deleted(self, instance: Instance) -> Instance:
        """Show a deleted machine as ending, or as dead if its deletion has failed or hangs.

        To GCE's listing, a VM that is being deleted looks like one that is being stopped.
        """
        since = self._deleted.get(instance.id)
        if since is None:
            return instance
        overdue = self.retry.clock() - since > _DELETE_SECONDS
        return replace(instance, state=State.DEAD if overdue else State.ENDING)

    def _look_for_stray_tpus(self) -> None:
        """Look once for TPUs of a type that has left the file.

        Errors are ignored, since most projects have the TPU API turned off.
        """
        for zone in listed_zones(self.provider):
            with suppress(CloudError):
                tpus = self._tpus.listing(zone, replace(self.retry, deadline=0))
                if any(tpu.tags.get(CLUSTER_TAG) == self.cluster_name for tpu in tpus):
                    with self._lock:
                        self._tpu_zones |= {zone}
        self._looked_for_tpus = True

    def tag(self, instance_id: str, tags: Tags) -> None:
        self._kind(instance_id).tag(self._our(instance_id), tags)

    def terminate(self, instance_ids: Sequence[str]) -> None:
        def delete(instance: Instance, retry: Retry) -> None:
            if instance.state is not State.ENDING:
                self._kind(instance.id).delete(instance, retry)
                with self._lock:
                    self._deleted[instance.id] = self.retry.clock()

        self._for_each(instance_ids, delete)

    def stop(self, instance_ids: Sequence[str]) -> None:
        self._for_each(instance_ids, lambda instance, retry: self._kind(instance.id).stop(instance, retry))

    def resume(self, instance_id: str) -> None:
        self._kind(instance_id).resume(self._our(instance_id))

    def command_runner(self, instance: Instance, arguments: Config) -> SliceRunner | None:
        if self._kind(instance.id) is self._vms:
            return None
        return SliceRunner(partial(self._tpus.ready, instance.id, instance.zone), arguments)

    def _kind(self, instance_id: str) -> Vms | Tpus:
        return self._tpus if instance_id.endswith(f"-{Tpus.suffix}") else self._vms

    def _for_each(self, instance_ids: Sequence[str], act: Callable[[Instance, Retry], None]) -> None:
        """Make one call for each machine. The calls share a deadline, and each is tried at least once."""
        instances = self._ours(instance_ids)
        end = self.retry.clock() + self.retry.deadline

        def one(instance: Instance) -> None:
            with suppress(InstanceNotFound):
                act(instance, replace(self.retry, deadline=end - self.retry.clock()))

        with ThreadPoolExecutor(_THREADS) as pool:
            try_all([pool.submit(one, instance).result for instance in instances])


def _settle(
    kind: Vms | Tpus, begun: dict[str, Config | None], zone: str
) -> tuple[list[str], list[CloudError]]:
    """Wait for each creation. Returns the names of the machines that exist, and why the others do not."""
    names = []
    errors: list[CloudError] = []
    for name, operation in begun.items():
        try:
            kind.settle(operation, name, zone)
        except InstanceNotFound as error:  # something that node_config names
            errors.append(BadConfig(str(error)))
        except Unreachable:
            raise  # the same call settles the rest
        except CloudError as error:
            errors.append(error)
        else:
            names.append(name)
    return names, errors
