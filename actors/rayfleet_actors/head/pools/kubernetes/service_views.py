"""A Knative Service, a Deployment or a RayCluster, with its pods, as `service ls` shows it. Pure."""

from typing import NamedTuple

from rayfleet.protocol.service_views import ReplicaView, ServiceState, ServiceView
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet_actors.head.pools.kubernetes import causes, workloads
from rayfleet_actors.head.pools.kubernetes.api import DEPLOYMENT, KNATIVE, RAY_CLUSTER, Kind, Object
from rayfleet_actors.head.pools.kubernetes.causes import condition, words
from rayfleet_actors.head.pools.kubernetes.ownership import (
    SERVICE_LABEL,
    USER_LABEL,
    VERSION_LABEL,
    labels_of,
)


class _Readiness(NamedTuple):
    settled: bool  # its latest version is the only one serving
    serving: bool
    replicas: int
    desired: int | None = None
    url: str | None = None
    failure: str | None = None
    waiting: str | None = None


def service_view(
    kind: Kind, workload: Object, pods: list[Object], settings: KubernetesSettings
) -> ServiceView:
    instances = [_replica(pod) for pod in pods if pod["status"].get("phase") not in ("Failed", "Succeeded")]
    ready = [each["version"] for each in instances if each["state"] == "ready"]
    read = {KNATIVE: _knative, DEPLOYMENT: _deployment, RAY_CLUSTER: _ray_cluster}[kind]
    now, latest, made = read(workload, len(ready)), _version(workload), workloads.version_of(workload)
    state: ServiceState = "updating" if now.serving else "starting"
    if now.settled or now.failure:
        awake = now.replicas or kind == RAY_CLUSTER
        state = "failed" if not now.serving else "ready" if awake else "idle"
    cause = next((each["reason"] for each in instances if each["reason"]), None)
    reasons = [] if now.settled else [cause or now.failure or now.waiting]
    if made:
        reasons += workloads.notices(made.spec, settings, kind)
    return ServiceView(
        name=labels_of(workload)[SERVICE_LABEL],
        pool="kubernetes",
        user=made.user if made else labels_of(workload).get(USER_LABEL),
        url=now.url,
        auth="none",
        state=state,
        reason="; ".join(filter(None, reasons)) or None,
        version=latest if now.settled else min(filter(None, ready), default=None),
        latest_version=latest,
        failure=now.failure and "; ".join(filter(None, (now.failure, cause))),
        replicas=now.replicas,
        desired=now.desired,
        in_flight=None,
        queued=None,
        created_at=causes.seconds(workload["metadata"]["creationTimestamp"]),
        instances=instances,
        spec=made.spec.dump() if made else {},
    )


def _version(found: Object) -> int | None:
    text = labels_of(found).get(VERSION_LABEL, "").removeprefix("v")
    return int(text) if text.isdecimal() else None


def _replica(pod: Object) -> ReplicaView:
    view = ReplicaView(
        id=pod["metadata"]["name"],
        version=_version(pod),
        state="starting" if pod["spec"].get("nodeName") else "pending",
        reason=None,
        node=pod["spec"].get("nodeName"),
        gpus=[],
        in_flight=None,
    )
    if pod["metadata"].get("deletionTimestamp"):
        view["state"] = "draining"
    elif condition(pod, "Ready"):
        view["state"] = "ready"
    elif last := causes.container_status(pod).get("lastState", {}).get("terminated"):
        killed = last.get("reason") == "OOMKilled"
        view["reason"] = "out of memory" if killed else f"exited with code {last['exitCode']}"
    else:
        view["reason"] = causes.why_waiting(pod)
    return view


def _is_current(workload: Object) -> bool:
    """Until its controller has seen a change, its status is that of the version before."""
    return bool(workload.get("status", {}).get("observedGeneration") == workload["metadata"]["generation"])


def _knative(workload: Object, ready: int) -> _Readiness:
    status, current = workload.get("status", {}), _is_current(workload)
    failed, waiting = condition(workload, "Ready", "False"), condition(workload, "Ready", "Unknown")
    return _Readiness(
        settled=current and bool(condition(workload, "Ready")),
        serving=bool(status.get("latestReadyRevisionName")),
        replicas=ready,
        url=status.get("url"),
        failure=words(failed) if failed and current else None,
        waiting=waiting.get("message") if waiting else None,
    )


def _deployment(workload: Object, _: int) -> _Readiness:
    status, metadata, desired = workload.get("status", {}), workload["metadata"], workload["spec"]["replicas"]
    counts = {status.get(name, 0) for name in ("replicas", "updatedReplicas", "readyReplicas")}
    stuck, blocked = condition(workload, "Progressing", "False"), condition(workload, "ReplicaFailure")
    settled = _is_current(workload) and counts == {desired}
    return _Readiness(
        settled=settled,
        serving=settled or status.get("readyReplicas", 0) > 0,
        replicas=status.get("readyReplicas", 0),
        desired=desired,
        url=f"http://{metadata['name']}.{metadata['namespace']}.svc",
        failure=words(blocked or stuck) if stuck and _is_current(workload) else None,
        waiting=words(blocked) if blocked else None,
    )


def _ray_cluster(workload: Object, _: int) -> _Readiness:
    status, failed = workload.get("status", {}), condition(workload, "ReplicaFailure")
    head_waits = condition(workload, "HeadPodReady", "False")
    ready = not head_waits and (
        status.get("state") == "ready" or bool(condition(workload, "RayClusterProvisioned"))
    )
    return _Readiness(
        settled=ready,
        serving=ready,
        replicas=status.get("readyWorkerReplicas", 0),
        desired=status.get("desiredWorkerReplicas", 0),
        failure=words(failed)
        if failed
        else status.get("reason")
        if status.get("state") == "failed"
        else None,
        waiting=words(head_waits) if head_waits else None,
    )
