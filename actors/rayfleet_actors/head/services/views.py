"""A service as users see it."""

from rayfleet.protocol.service_views import ReplicaView, ServiceState, ServiceView
from rayfleet_actors.head.services.deployment import Deployment


def service_view(service: Deployment, gateway_url: str, gateway_problem: str | None) -> ServiceView:
    record, traffic = service.record, service.traffic
    ready = sum(record.slots[id].version <= record.current.number for id in service.ready())
    state, reason = _state(service, ready)
    return ServiceView(
        name=record.name,
        pool=None,
        user=record.owner,
        url=f"{gateway_url}/{record.name}",
        auth="token" if service.guarded else "none",
        state=state,
        reason=gateway_problem or reason,
        version=record.serving.number if record.serving else None,
        latest_version=(record.trial or record.current).number,
        failure=record.trial.failure if record.trial else None,
        replicas=ready,
        desired=record.desired if record.serving else len(service.active()),
        in_flight=traffic.in_flight if traffic else None,
        queued=traffic.queued if traffic else None,
        created_at=record.created_at,
        instances=[_replica_view(service, id) for id in record.slots if id in service.actions],
        spec=record.current.spec.dump(),
    )


def _state(service: Deployment, ready: int) -> tuple[ServiceState, str | None]:
    record = service.record
    failure = record.trial.failure if record.trial else None
    if record.candidate:
        return "updating" if record.serving else "starting", service.obstacle(record.candidate)
    if record.serving is None:
        return "failed", failure
    reason = service.obstacle(record.serving) or failure
    if service.older():
        return "updating", reason
    if record.desired == 0:
        return "idle", failure
    return "ready" if ready and not record.settling else "starting", reason


def _replica_view(service: Deployment, id: str) -> ReplicaView:
    slot, action, status = service.record.slots[id], service.actions[id], service.status(id)
    view = ReplicaView(
        id=id,
        version=slot.version,
        state="pending" if action["state"] == "pending" else "starting",
        reason=service.problem(id),
        node=action["node"],
        gpus=action["gpus"],
        in_flight=status.in_flight if service.traffic else None,
    )
    if slot.retired_at is not None:
        view["state"] = "draining"
    elif status.ready:
        view["state"] = "ready"
    return view
