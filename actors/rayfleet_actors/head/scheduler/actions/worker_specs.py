"""What a worker of an action's Ray cluster is, given the action."""

import json
from dataclasses import replace

from rayfleet.specs.action import ActionSpec
from rayfleet.specs.ray_cluster import worker_command
from rayfleet_actors.head.scheduler.actions.part_names import cluster_key, part_name, worker_id
from rayfleet_actors.head.store.ray_records import Worker
from rayfleet_actors.head.store.records import Action

_INHERITED = (
    *("project", "labels", "priority", "preemptible"),
    *("code", "inputs", "requirements", "python", "workdir", "env", "secrets", "gpu_limit", "gpu_ids"),
    *("image", "pull", "volumes", "network", "shm_size"),
    *("entrypoint", "user", "ipc", "ulimits", "devices", "runtime"),
)
_FROM_RAY = {"gpu_memory", "cpus", "memory", "gpu_model", "spot"}


def new_worker(parent: Action, spec: ActionSpec, worker: Worker, now: float) -> Action:
    """Make the record of a worker for the present attempt of a parent with this spec."""
    assert spec.ray
    given = spec.dump()
    fields = {name: given[name] for name in _INHERITED if name in given}
    fields |= spec.ray.model_dump(mode="json", include=_FROM_RAY, exclude_none=True)
    fields |= {
        "command": worker_command(spec.command),
        "name": part_name(spec.name or parent.id, f"worker-{worker.number}"),
        "profile": part_name(spec.sizing_profile or parent.id, "workers"),
        "sync": 0,  # off
    }
    return Action(
        worker_id(parent, worker.number),
        json.dumps(fields),
        fingerprint="",
        submitted_at=now,
        user=parent.user,
        folder=parent.folder,
        path=parent.path,
        parent=parent.id,
        worker=worker,
        reason_code="submitted",
    )


def first_workers(parent: Action, spec: ActionSpec, at_least: int = 0) -> list[Action]:
    """Make up the workers with which an action's cluster begins, to try them on the planner."""
    if spec.ray is None:
        return []
    count = min(max(spec.ray.least_workers, at_least), spec.ray.most_workers)
    worker = Worker(cluster_key(parent), 1, address="", apart=spec.ray.share_cards is False)
    model = new_worker(parent, spec, worker, parent.submitted_at)
    return [replace(model, id=f"{parent.id}/worker-{number}") for number in range(1, count + 1)]
