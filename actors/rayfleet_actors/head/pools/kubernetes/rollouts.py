"""Reads how far a Knative Service, a Deployment or a RayCluster has rolled out. It calls nothing."""

from typing import NamedTuple

from rayfleet_actors.head.pools.kubernetes.api import DEPLOYMENT, KNATIVE, Kind, Object
from rayfleet_actors.head.pools.kubernetes.causes import condition, words


class Rollout(NamedTuple):
    settled: bool  # its latest version is the only one serving
    serving: bool
    replicas: int | None = None  # that are ready; None if only its pods can tell
    desired: int | None = None
    url: str | None = None
    failure: str | None = None
    waiting: str | None = None


def rollout_of(kind: Kind, workload: Object) -> Rollout:
    if kind == KNATIVE:
        return _knative(workload)
    return _deployment(workload) if kind == DEPLOYMENT else _ray_cluster(workload)


def _is_current(workload: Object) -> bool:
    """Say whether its controller has seen the latest change. Until then, its status is an older one's."""
    return bool(workload.get("status", {}).get("observedGeneration") == workload["metadata"]["generation"])


def _knative(workload: Object) -> Rollout:
    status = workload.get("status", {})
    current = _is_current(workload)
    failed = condition(workload, "Ready", "False")
    waiting = condition(workload, "Ready", "Unknown")
    return Rollout(
        settled=current and bool(condition(workload, "Ready")),
        serving=bool(status.get("latestReadyRevisionName")),
        url=status.get("url"),
        failure=words(failed) if failed and current else None,
        waiting=waiting.get("message") if waiting else None,
    )


def _deployment(workload: Object) -> Rollout:
    status = workload.get("status", {})
    metadata = workload["metadata"]
    desired = workload["spec"]["replicas"]
    ready = status.get("readyReplicas", 0)
    counts = {status.get("replicas", 0), status.get("updatedReplicas", 0), ready}
    settled = _is_current(workload) and counts == {desired}
    blocked = condition(workload, "ReplicaFailure")
    return Rollout(
        settled=settled,
        serving=settled or ready > 0,
        replicas=ready,
        desired=desired,
        url=f"http://{metadata['name']}.{metadata['namespace']}.svc",
        failure=_deployment_failure(workload),
        waiting=words(blocked) if blocked else None,
    )


def _deployment_failure(workload: Object) -> str | None:
    stuck = condition(workload, "Progressing", "False")
    if not stuck or not _is_current(workload):
        return None
    if blocked := condition(workload, "ReplicaFailure"):
        return words(blocked)
    # When a change also scales it, the controller does that first, and keeps the older version's verdict.
    has_begun = workload["status"].get("updatedReplicas", 0) > 0
    if stuck.get("reason") == "ProgressDeadlineExceeded" and not has_begun:
        return None
    return words(stuck)


def _ray_cluster(workload: Object) -> Rollout:
    status = workload.get("status", {})
    head_waits = condition(workload, "HeadPodReady", "False")
    provisioned = status.get("state") == "ready" or bool(condition(workload, "RayClusterProvisioned"))
    ready = provisioned and not head_waits
    failure = None
    if failed := condition(workload, "ReplicaFailure"):
        failure = words(failed)
    elif status.get("state") == "failed":
        failure = status.get("reason")
    return Rollout(
        settled=ready,
        serving=ready,
        replicas=status.get("readyWorkerReplicas", 0),
        desired=status.get("desiredWorkerReplicas", 0),
        failure=failure,
        waiting=words(head_waits) if head_waits else None,
    )
