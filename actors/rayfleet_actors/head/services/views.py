"""Shows a service on the fleet's own nodes as users see it."""

from rayfleet.protocol.service_views import ReplicaView, ServiceState, ServiceView
from rayfleet_actors.head.services.replicas import Replicas
from rayfleet_actors.head.services.rollout import PROVING_SECONDS


def service_view(replicas: Replicas, gateway_url: str, gateway_problem: str | None) -> ServiceView:
    record = replicas.record
    traffic = replicas.traffic
    ready = sum(record.slots[id].version <= record.current.number for id in replicas.ready())
    state, reason = _state(replicas, ready)
    return ServiceView(
        name=record.name,
        pool=None,
        user=record.owner,
        url=f"{gateway_url}/{record.name}",
        auth="token" if replicas.guarded else "none",
        state=state,
        reason=gateway_problem or reason,
        version=record.serving.number if record.serving else None,
        latest_version=record.latest.number,
        failure=record.latest.failure,
        replicas=ready,
        desired=record.desired if record.serving else len(replicas.active()),
        in_flight=traffic.in_flight if traffic else None,
        queued=traffic.queued if traffic else None,
        created_at=record.created_at,
        instances=[_replica_view(replicas, id) for id in record.slots if id in replicas.actions],
        spec=record.current.spec.dump(),
    )


def _state(replicas: Replicas, ready: int) -> tuple[ServiceState, str | None]:
    """Give the service's state, and the reason for it."""
    record = replicas.record
    failure = record.latest.failure
    if record.candidate:
        state: ServiceState = "updating" if record.serving else "starting"
        if replicas.ready(record.candidate):
            return (
                state,
                f"version {record.candidate.number} is ready, and must stay so for {PROVING_SECONDS}s",
            )
        return state, replicas.obstacle(record.candidate)
    if record.serving is None:
        return "failed", failure
    reason = replicas.obstacle(record.serving) or failure
    if replicas.older():
        return "updating", reason
    if record.desired == 0:
        return "idle", failure
    if ready and not record.settling:
        return "ready", reason
    return "starting", reason


def _replica_view(replicas: Replicas, id: str) -> ReplicaView:
    slot = replicas.record.slots[id]
    action = replicas.actions[id]
    status = replicas.status(id)
    view = ReplicaView(
        id=id,
        version=slot.version,
        state="pending" if action["state"] == "pending" else "starting",
        reason=replicas.problem(id),
        node=action["node"],
        gpus=action["gpus"],
        in_flight=status.in_flight if replicas.traffic else None,
    )
    if slot.retired_at is not None:
        view["state"] = "draining"
    elif status.ready:
        view["state"] = "ready"
    return view
