"""What the intake refuses: fields that do not go together, and actions that could never start."""

from collections.abc import Mapping, Sequence
from typing import Any

from rayfleet.errors import ActionTooLarge, Conflict
from rayfleet.planning.model import Request
from rayfleet.planning.planner import Planner
from rayfleet.specs.action import MOST_IN_A_GROUP, ActionSpec
from rayfleet.specs.units import counted
from rayfleet_actors.head.scheduler.actions.inputs import StartingData
from rayfleet_actors.head.scheduler.actions.links import Entry, wrong
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.worker_specs import first_workers
from rayfleet_actors.head.store.records import Action

_LONGEST_WARMTH = 24 * 3600
_LEASE_FIELDS = {
    *("gpu_memory", "gpus", "split", "gpu_ids", "gpu_limit", "gpu_model", "node", "spot", "cpus", "memory"),
    *("priority", "id", "name", "project", "labels"),
}


def check_fields(spec: ActionSpec) -> None:
    if spec.nodes > 1 and spec.group:
        raise wrong("nodes", "makes a group by itself, so it cannot go with group; remove one of them")
    if (spec.keep_warm or 0) > _LONGEST_WARMTH:
        raise wrong("keep_warm", "is a day at most; to keep a node for longer, run `rayfleet nodes add`")
    if spec.ray:
        _check_ray(spec)


def _check_ray(spec: ActionSpec) -> None:
    assert spec.ray
    if spec.nodes > 1 or spec.group:
        other = "group" if spec.group else "nodes"
        raise wrong("ray", f"starts workers by itself, so it cannot go with {other}; remove one of them")
    if spec.ray.gpu_model and spec.ray.gpu_memory is None:
        raise wrong("ray", "gpu_model chooses a card, but its workers ask for none; add gpu_memory to ray")
    if spec.image and spec.network != "host" and not spec.pool:
        raise wrong(
            "ray", "its containers must reach each other at their nodes' addresses; add network: host"
        )
    if "RAY_AUTH_TOKEN" in spec.env | spec.secrets:
        raise wrong("ray", "its cluster gets a token of its own; remove RAY_AUTH_TOKEN from env and secrets")


def check_lease(spec: ActionSpec) -> None:
    if extra := sorted(spec.model_fields_set - _LEASE_FIELDS):
        raise wrong(extra[0], "does not apply to a lease, which runs no command; remove it")
    if spec.gpu_memory == "auto":
        raise wrong("gpu_memory", "a lease cannot move to a larger slice, so it cannot be auto; give a size")


def check_group_size(members: Sequence[Entry]) -> None:
    group = members[0].spec.group
    if group and not 1 < len(members) <= MOST_IN_A_GROUP:
        raise wrong(
            "group",
            f"{group!r} has {len(members)} of the 2 to {MOST_IN_A_GROUP} members that a group takes; "
            "submit them together, in one file or one submit_many",
        )


def check_restartable(action: Action, changes: Mapping[str, Any], same_container: bool) -> None:
    if action.lease:
        raise Conflict(f"{action.id} is a lease, which runs no command; call reserve() again instead.")
    if action.worker:
        raise Conflict(
            f"{action.id} is a worker of {action.parent}, which replaces it if need be. "
            f"To begin afresh, run: rayfleet restart {action.parent}"
        )
    if defect := action.defect:
        raise Conflict(f"{action.id} cannot be restarted, as {defect}; submit it again instead.")
    if same_container and (changes or not action.spec.image):
        raise Conflict("Only an unchanged action with an image can restart in the same container.")


def check_all_ranks_are_known(members: Sequence[Action]) -> None:
    first = members[0]
    if first.rank is not None and len(members) < first.spec.nodes:
        raise Conflict(
            f"{first.id} cannot be restarted, as only {len(members)} of its {first.spec.nodes} ranks "
            "were found after the loss of the head; submit it again, under a new id."
        )


def check_fit(
    planner: Planner,
    queue: Queue,
    members: Sequence[Entry],
    data: Mapping[str, StartingData],
    say_which: bool = False,
) -> None:
    """Refuse an action, or a group, that no node on offer could ever take."""
    first = members[0]
    if any(member.spec.pool for member in members):
        if first.spec.group:
            raise wrong("group", "is not offered in a pool; remove group or pool")
        return
    requests = [queue.trial(action, spec, data.get(action.id)) for action, spec, _ in members]
    workers = first_workers(first.action, first.spec, at_least=1)
    try:
        planner.check(*requests)
        if workers:
            wanted = [queue.trial(worker, worker.spec, data.get(first.action.id)) for worker in workers]
            _check_workers_fit(planner, requests[0], wanted)
    except ActionTooLarge as error:
        if not say_which:
            raise
        which = first.spec.group or first.spec.name or first.action.id
        raise ActionTooLarge(f"{which}: {error}") from None


def _check_workers_fit(planner: Planner, parent: Request, workers: list[Request]) -> None:
    """Refuse a Ray cluster that could never have a worker, or not its least number beside its head."""
    trials = {
        "no worker could run": workers[:1],
        f"the action and {counted(len(workers), 'worker')} could not run together": [parent, *workers],
    }
    for problem, together in trials.items():
        try:
            planner.check(*together)
        except ActionTooLarge as error:
            raise ActionTooLarge(f"ray: {problem}. {error}") from None
