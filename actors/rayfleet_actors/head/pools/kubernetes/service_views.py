"""Shows a Knative Service, a Deployment or a RayCluster, with its pods, as a service. It calls nothing."""

from typing import NamedTuple

from rayfleet.protocol.service_views import ReplicaView, ServiceState, ServiceView
from rayfleet.specs.action_types import GpuLimit
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet_actors.head.pools.kubernetes import causes, workloads
from rayfleet_actors.head.pools.kubernetes.api import RAY_CLUSTER, Kind, Object
from rayfleet_actors.head.pools.kubernetes.ownership import (
    SERVICE_LABEL,
    USER_LABEL,
    labels_of,
    version_number,
)
from rayfleet_actors.head.pools.kubernetes.rollouts import Rollout, rollout_of
from rayfleet_actors.head.stored import Unreadable


class Sighting(NamedTuple):
    """A service as it was read from Kubernetes."""

    kind: Kind
    workload: Object
    pods: list[Object]

    @property
    def name(self) -> str:
        return labels_of(self.workload)[SERVICE_LABEL]


def service_view(
    seen: Sighting, settings: KubernetesSettings, fleet_limit: GpuLimit, earlier_failure: str | None
) -> ServiceView:
    """Make the view. `earlier_failure` is what was already shown of its latest version."""
    kind, workload, pods = seen
    instances = _instances(pods)
    ready_versions = [each["version"] for each in instances if each["state"] == "ready"]
    rollout = rollout_of(kind, workload)
    rollout = rollout._replace(failure=rollout.failure or earlier_failure)
    replicas = len(ready_versions) if rollout.replicas is None else rollout.replicas
    pod_cause = next((each["reason"] for each in instances if each["reason"]), None)
    made, notices = _made_from(kind, workload, settings, fleet_limit)
    latest = version_number(workload)
    return ServiceView(
        name=seen.name,
        pool="kubernetes",
        user=made.user if made else labels_of(workload).get(USER_LABEL),
        url=rollout.url + made.spec.kept_prefix if rollout.url and made else rollout.url,
        auth="none",
        state=_state(kind, rollout, replicas),
        reason=_joined(_obstacle(rollout, pod_cause), *notices),
        version=latest if rollout.settled else min(filter(None, ready_versions), default=None),
        latest_version=latest,
        failure=_joined(rollout.failure, pod_cause) if rollout.failure else None,
        replicas=replicas,
        desired=rollout.desired,
        in_flight=None,
        queued=None,
        created_at=causes.seconds(workload["metadata"]["creationTimestamp"]),
        instances=instances,
        spec=made.spec.dump() if made else {},
    )


def _made_from(
    kind: Kind, workload: Object, settings: KubernetesSettings, fleet_limit: GpuLimit
) -> tuple[workloads.Version | None, list[str]]:
    """Give the version that a workload was made from, if that is known, and what its user should be told."""
    try:
        version = workloads.version_of(workload)
    except Unreadable as error:
        return None, [str(error)]
    return version, workloads.notices(version.spec, settings, fleet_limit, kind) if version else []


def _state(kind: Kind, rollout: Rollout, replicas: int) -> ServiceState:
    if not rollout.settled and not rollout.failure:
        return "updating" if rollout.serving else "starting"
    if not rollout.serving:
        return "failed"
    return "ready" if replicas or kind == RAY_CLUSTER else "idle"


def _obstacle(rollout: Rollout, pod_cause: str | None) -> str | None:
    if rollout.settled:
        return None
    return pod_cause or rollout.failure or rollout.waiting


def _joined(*sentences: str | None) -> str | None:
    return "; ".join(filter(None, sentences)) or None


def _instances(pods: list[Object]) -> list[ReplicaView]:
    return [_replica(pod) for pod in pods if pod["status"].get("phase") not in ("Failed", "Succeeded")]


def _replica(pod: Object) -> ReplicaView:
    node = pod["spec"].get("nodeName")
    view = ReplicaView(
        id=pod["metadata"]["name"],
        version=version_number(pod),
        state="starting" if node else "pending",
        reason=None,
        node=node,
        gpus=[],
        in_flight=None,
    )
    if pod["metadata"].get("deletionTimestamp"):
        view["state"] = "draining"
    elif causes.condition(pod, "Ready"):
        view["state"] = "ready"
    elif last := causes.container_status(pod).get("lastState", {}).get("terminated"):
        killed = last.get("reason") == "OOMKilled"
        view["reason"] = "out of memory" if killed else f"exited with code {last['exitCode']}"
    else:
        view["reason"] = causes.why_waiting(pod)
    return view
