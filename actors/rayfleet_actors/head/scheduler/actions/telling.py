"""What events and the log say of an action."""

from rayfleet.specs.units import format_mib
from rayfleet_actors.head.store.records import Action, Attempt


def event_data(action: Action) -> dict[str, object]:
    spec = action.spec
    attempt = action.attempt
    data: dict[str, object] = {
        "state": action.state,
        "reason": action.reason,
        "reason_code": action.reason_code,
        "attempt": action.number,
        "exit_code": attempt and attempt.exit_code,
        "node": attempt and attempt.node,
        "name": spec.name,
        "project": spec.project,
        "labels": spec.labels,
        "user": action.user,
    }
    if action.parent:
        data["parent"] = action.parent
    return data


def holding(attempt: Attempt) -> str:
    """Say, for the log, what an attempt holds."""
    parts = [f"{format_mib(slice['memory_mib'])} of card {slice['index']}" for slice in attempt.slices]
    parts.append(f"{attempt.need.milli_cpus / 1000:g} CPUs")
    if attempt.need.memory_mib:
        parts.append(f"{format_mib(attempt.need.memory_mib)} of memory")
    return ", ".join(parts)
