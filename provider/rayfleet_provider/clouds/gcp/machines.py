"""The two kinds of machine, Compute Engine's VMs and TPU nodes, behind the same few calls."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from rayfleet_provider.cloud import CLUSTER_TAG, Config, Instance, State, Tags
from rayfleet_provider.clouds.gcp import bodies, offerings
from rayfleet_provider.clouds.gcp.api import AlreadyExists, Api, Stale, endpoint, last_part
from rayfleet_provider.clouds.rented import listed_zones
from rayfleet_provider.errors import BadConfig, CloudError, InstanceNotFound, NoCapacity, Unreachable
from rayfleet_provider.retry import Retry
from rayfleet_provider.tags import LAUNCH_KEY

_VM_SECONDS = 300  # deadlines: for a VM to start, for a TPU to, and for labels to be written
_TPU_SECONDS = 900
_LABEL_SECONDS = 120
_VM_STATES = {
    "RUNNING": State.RUNNING,
    **dict.fromkeys(("PENDING_STOP", "STOPPING", "SUSPENDING", "DEPROVISIONING"), State.STOPPING),
    **dict.fromkeys(("TERMINATED", "STOPPED", "SUSPENDED"), State.STOPPED),  # TERMINATED is not deleted
}
_TPU_STATES = {
    "READY": State.RUNNING,
    "STOPPING": State.STOPPING,
    "DELETING": State.ENDING,
    **dict.fromkeys(("PREEMPTED", "TERMINATED", "STOPPED", "HIDING", "HIDDEN"), State.DEAD),
}


class Vms:
    suffix = "compute"

    def __init__(self, api: Api) -> None:
        self._api = api
        self._provider = api.cloud.provider

    def begin(self, node_config: Config, tags: Tags, name: str, zone: str, request_id: str) -> Config | None:
        """Ask for a VM. Returns the operation that creates it, or None if an earlier request has."""
        project = self._provider["project_id"]
        url = f"{endpoint('compute')}projects/{project}/zones/{zone}/instances/{name}"
        try:
            return self._api.call(
                "compute.instances.insert",
                project=project,
                zone=zone,
                requestId=request_id,
                sourceInstanceTemplate=node_config.get("sourceInstanceTemplate"),
                body=bodies.vm_body(node_config, tags, name, zone, url),
            )
        except AlreadyExists:
            return None
        except (BadConfig, InstanceNotFound) as error:
            elsewhere = len(listed_zones(self._provider)) > 1 and "machineType" in node_config
            if elsewhere and not offerings.offered(self._api, node_config, zone):
                raise NoCapacity(offerings.not_offered(node_config, zone)) from error
            raise BadConfig(str(error)) from error

    def settle(self, operation: Config | None, name: str, zone: str) -> None:
        if operation:
            self._api.finish(operation, f"Creating {name}", _VM_SECONDS)

    def listing(self) -> Iterator[Instance]:
        """List the VMs of every zone, so that one is found even after its zone has left the file."""
        pages = self._api.pages(
            "compute.instances.aggregatedList",
            project=self._provider["project_id"],
            filter=f'labels.{CLUSTER_TAG} = "{self._api.cloud.cluster_name}"',
        )
        for page in pages:
            self._require_whole_region(page)
            for scope in page.get("items", {}).values():
                yield from (_vm(vm) for vm in scope.get("instances", ()) if self._is_ours(vm))

    def _require_whole_region(self, page: Config) -> None:
        silent = list(page.get("unreachables", ()))
        for name, scope in page.get("items", {}).items():
            if scope.get("warning", {}).get("code") == "UNREACHABLE":
                silent.append(name)
        for name in silent:
            if f"{self._provider['region']}-" in name:
                raise Unreachable(f"GCE cannot list {name} now.")

    def _is_ours(self, vm: Config) -> bool:
        zone = last_part(vm["zone"])
        labels = vm.get("labels", {})
        if "tpu_cores" in labels:  # a TPU's hosts can show as VMs too
            return False
        # To Ray's own provider, the same name in another zone is another cluster.
        launched_in_region = zone.startswith(f"{self._provider['region']}-") and LAUNCH_KEY in labels
        return launched_in_region or zone in listed_zones(self._provider)

    def tag(self, instance: Instance, tags: Tags) -> None:
        def merge() -> None:
            vm = self._call("get", instance)
            labels = {**vm.get("labels", {}), **tags}
            if labels != vm.get("labels"):
                body = {"labels": labels, "labelFingerprint": vm["labelFingerprint"]}
                operation = self._call("setLabels", instance, body=body, requestId=str(uuid.uuid4()))
                self._api.finish(operation, f"Labelling {instance.id}", _LABEL_SECONDS)

        self._api.cloud.retry.call(merge, on=(Stale,))

    def delete(self, instance: Instance, retry: Retry) -> None:
        self._call("delete", instance, retry, requestId=str(uuid.uuid4()))

    def stop(self, instance: Instance, retry: Retry) -> None:
        self._call("stop", instance, retry, requestId=str(uuid.uuid4()))

    def resume(self, instance: Instance) -> None:
        def at_rest() -> str | None:
            status: str = self._call("get", instance)["status"]
            return None if _VM_STATES.get(status) is State.STOPPING else status

        status = self._api.cloud.retry.poll(at_rest, f"Stopping {instance.id}", _VM_SECONDS)
        method = "resume" if status == "SUSPENDED" else "start"
        operation = self._call(method, instance, requestId=str(uuid.uuid4()))
        self._api.finish(operation, f"Starting {instance.id}", _VM_SECONDS)

    def _call(
        self, method: str, instance: Instance, retry: Retry | None = None, **parameters: object
    ) -> Config:
        where = {"project": self._provider["project_id"], "zone": instance.zone, "instance": instance.id}
        return self._api.call(f"compute.instances.{method}", retry, **where, **parameters)


class Tpus:
    suffix = "tpu"
    _NODES = "tpu.projects.locations.nodes"

    def __init__(self, api: Api) -> None:
        self._api = api
        self._busy: dict[str, threading.Lock] = {}

    def begin(self, node_config: Config, tags: Tags, name: str, zone: str, request_id: str) -> Config | None:
        """Ask for a TPU. The API takes no request id, so the name is what makes a repeat harmless."""
        body = bodies.tpu_body(node_config, tags, f"{endpoint('tpu')}v2/{self._path(zone, name)}")
        try:
            return self._api.call(f"{self._NODES}.create", parent=self._parent(zone), nodeId=name, body=body)
        except AlreadyExists:
            return None
        except InstanceNotFound as error:
            raise BadConfig(str(error)) from error

    def settle(self, operation: Config | None, name: str, zone: str) -> None:
        try:
            if operation:
                self._api.finish(operation, f"Creating {name}", _TPU_SECONDS)
            else:
                self._outwait(name, zone)
        except Unreachable:
            raise
        except CloudError:
            with suppress(CloudError):  # what a failed creation may leave behind
                self._api.call(f"{self._NODES}.delete", name=self._path(zone, name))
            raise

    def _outwait(self, name: str, zone: str) -> None:
        """Wait for a TPU whose operation was lost, so that only its state tells how its creation went."""
        try:
            self.ready(name, zone)
        except InstanceNotFound as error:
            raise NoCapacity(f"The TPU {name} could not be created in {zone}.") from error
        except CloudError as error:
            raise Unreachable(str(error)) from error

    def ready(self, name: str, zone: str | None) -> Config:
        """Wait until all the hosts of a TPU are up, and return its description."""

        def look() -> Config | None:
            node = self._api.call(f"{self._NODES}.get", name=self._path(zone, name))
            state = _tpu(node).state
            if state not in (State.PENDING, State.RUNNING):
                raise InstanceNotFound(f"The TPU {name} is {node['state']}.")
            return node if state is State.RUNNING else None

        return self._api.cloud.retry.poll(look, f"Creating {name}", _TPU_SECONDS)

    def listing(self, zone: str, retry: Retry | None = None) -> Iterator[Instance]:
        for page in self._api.pages(f"{self._NODES}.list", retry, parent=self._parent(zone), pageSize=1000):
            if page.get("unreachable"):
                raise Unreachable(f"The TPUs of {zone} cannot be listed now.")
            yield from map(_tpu, page.get("nodes", ()))

    def tag(self, instance: Instance, tags: Tags) -> None:
        path = self._path(instance.zone, instance.id)
        with self._busy.setdefault(instance.id, threading.Lock()):  # its labels have no fingerprint
            known = self._api.call(f"{self._NODES}.get", name=path).get("labels", {})
            labels = {**known, **tags}
            if labels != known:
                operation = self._api.call(
                    f"{self._NODES}.patch", name=path, updateMask="labels", body={"labels": labels}
                )
                self._api.finish(operation, f"Labelling {instance.id}", _LABEL_SECONDS)

    def delete(self, instance: Instance, retry: Retry) -> None:
        self._api.call(f"{self._NODES}.delete", retry, name=self._path(instance.zone, instance.id))
        self._busy.pop(instance.id, None)

    def stop(self, instance: Instance, retry: Retry) -> None:
        raise BadConfig(f"{instance.id} is a TPU, which is not kept stopped; delete it instead.")

    def resume(self, instance: Instance) -> None:
        raise BadConfig(f"{instance.id} is a TPU, which is not started again; add a new one instead.")

    def _parent(self, zone: str | None) -> str:
        return f"projects/{self._api.cloud.provider['project_id']}/locations/{zone}"

    def _path(self, zone: str | None, name: str) -> str:
        return f"{self._parent(zone)}/nodes/{name}"


def can_stop(machine: Config) -> bool:
    """Tell whether a machine can be stopped and come back whole. A local SSD would lose its contents."""
    scratch = any(disk.get("type") == "SCRATCH" for disk in machine.get("disks", ()))
    return not (scratch or bodies.is_spot(machine) or bodies.is_tpu(machine))


def _seconds(timestamp: str | None) -> float | None:
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None


def _vm(vm: Config) -> Instance:
    state = _VM_STATES.get(vm["status"], State.PENDING)
    interface = (vm.get("networkInterfaces") or [{}])[0]
    return Instance(
        id=vm["name"],
        state=State.DEAD if state is State.STOPPED and bodies.is_spot(vm) else state,
        tags=vm.get("labels", {}),
        private_ip=interface.get("networkIP"),
        public_ip=(interface.get("accessConfigs") or [{}])[0].get("natIP"),
        zone=last_part(vm["zone"]),
        launched_at=_seconds(vm.get("lastStartTimestamp") or vm.get("creationTimestamp")),
        can_stop=can_stop(vm),
    )


def _tpu(node: Config) -> Instance:
    hosts = tuple(
        (host.get("ipAddress"), host.get("accessConfig", {}).get("externalIp"))
        for host in node.get("networkEndpoints", ())
    )
    private_ip, public_ip = hosts[0] if hosts else (None, None)
    *_, zone, _, name = node["name"].split("/")
    return Instance(
        id=name,
        state=_TPU_STATES.get(node.get("state", ""), State.PENDING),
        tags=node.get("labels", {}),
        private_ip=private_ip,
        public_ip=public_ip,
        zone=zone,
        launched_at=_seconds(node.get("createTime")),
        can_stop=False,
        hosts=hosts,
    )
