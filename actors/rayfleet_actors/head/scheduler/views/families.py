"""The parts of an action, as `show` and `why` give them: its Ray workers, or its further ranks."""

from collections import Counter
from collections.abc import Callable, Sequence

from rayfleet.protocol.views import ActionView, PartView, ReasonCode, Usage
from rayfleet.specs.units import counted
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.store import families
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.records import Action

_ENDED_WORKERS_SHOWN = 20

_Explain = Callable[[Action], tuple[ReasonCode | None, str | None]]  # what a pending action waits for


def role_of(action: Action) -> str | None:
    """Say what it is to its group or its parent."""
    if action.worker:
        return f"worker {action.worker.number}"
    return None if action.rank is None else f"rank {action.rank}"


def add_parts(
    view: ActionView,
    action: Action,
    store: Store,
    now: float,
    find: Callable[[str], Action | None],
    explain: _Explain = lambda action: (action.reason_code, action.reason),
) -> None:
    """List an action's parts in its view, and add their cost to its own."""
    could_have_parts = action.rank == 0 or "ray" in view["spec"] or action.number > 1
    if not could_have_parts:
        return
    ends = families.parts_of(store, action.id)
    if not ends:
        return
    hidden = set()
    if action.rank is None:
        ended = sorted((end, id) for id, end in ends.items() if end is not None)
        hidden = {id for _, id in ended[:-_ENDED_WORKERS_SHOWN]}
    parts = filter(None, (find(id) for id in ends if id not in hidden))
    view["parts"] = [_part_view(part, explain) for part in parts]
    cost = families.cost_of_parts(store, action.id, now)
    view["cost"] = None if cost is None or view["cost"] is None else view["cost"] + cost


def _part_view(part: Action, explain: _Explain) -> PartView:
    attempt = part.attempt
    code, reason = explain(part) if part.state == "pending" else (part.reason_code, part.reason)
    return PartView(
        id=part.id,
        role=role_of(part) or "part",
        state=part.state,
        reason=reason,
        reason_code=code,
        exit_code=attempt.exit_code if attempt else None,
        node=attempt.node if attempt else None,
        gpus=attempt.slices if attempt else [],
        usage=part.placed.usage if part.placed else Usage(),
        peak=attempt.peak if attempt else Usage(),
        kept_until=part.placed.kept_until if part.placed else None,
    )


def describe_workers(workers: Sequence[Action], queue: Queue) -> str:
    """Say how many workers a cluster has, and what those that it lacks wait for."""
    waiting = [worker for worker in workers if worker.state == "pending"]
    states = Counter(worker.state for worker in workers)
    sentence = f"Its Ray cluster has {counted(states['running'], 'worker')} running"
    if states["starting"]:
        sentence += f", {states['starting']} starting"
    if not waiting:
        return f"{sentence}."
    _, cause = queue.explain(waiting[0])
    return f"{sentence}, and {len(waiting)} waiting. For {role_of(waiting[0])}: {cause}"
