"""What the scheduler reports of services, as JSON."""

from typing import Any, Literal

from typing_extensions import TypedDict

from rayfleet.protocol.views import DryRunView, SliceView

# `idle` is scaled to zero, and `updating` serves while a newer version rolls out.
ServiceState = Literal["starting", "ready", "idle", "updating", "failed"]


class ReplicaView(TypedDict):
    id: str  # its action's; on Kubernetes, its pod's name
    version: int | None
    state: Literal["pending", "starting", "ready", "draining"]
    reason: str | None
    node: str | None
    gpus: list[SliceView]
    in_flight: int | None


class ServiceView(TypedDict):
    name: str
    pool: str | None
    user: str | None
    url: str | None
    auth: str
    state: ServiceState
    reason: str | None
    version: int | None  # the one that takes requests
    latest_version: int | None
    failure: str | None  # why the latest version was given up
    replicas: int  # that are ready
    desired: int | None
    in_flight: int | None
    queued: int | None
    created_at: float | None
    instances: list[ReplicaView]
    spec: dict[str, Any]


class ServicePlanView(TypedDict):
    """What deploying would do."""

    name: str
    change: Literal["create", "new version", "settings", "none"]
    placement: DryRunView | None  # of the first replicas, on the fleet's own nodes
    manifests: list[dict[str, Any]]  # on Kubernetes


class ServiceLogView(TypedDict):
    """More of one replica's log."""

    replica: str
    text: str
    cursor: str  # give it back to read on from here; empty once the replica is forgotten
