"""Puts the parts of an action into words: the workers of its Ray cluster, or its further ranks."""

from rayfleet.cli.output import size
from rayfleet.protocol.views import ENDED_STATES, ActionView, PartView
from rayfleet.protocol.wire import culprit_of
from rayfleet.specs.units import counted


def belonging_of(view: ActionView) -> str | None:
    return f"{view['role']} of {view['parent']}" if view["parent"] else None


def summary_of(view: ActionView) -> str | None:
    """Say in a few words whose part it is, or what parts it has."""
    if view["parent"]:
        return belonging_of(view)
    if view["role"]:
        return counted(len(view["parts"]) + 1, "rank")
    live = [part for part in view["parts"] if part["state"] not in ENDED_STATES]
    if not live:
        return None
    running = sum(part["state"] == "running" for part in live)
    workers = counted(len(live), "worker")
    return workers if running == len(live) else f"{running} of {workers} running"


def part_line(part: PartView) -> str:
    has_ended = part["state"] in ENDED_STATES
    usage = part["peak" if has_ended else "usage"]
    when = "at peak" if has_ended else "now"
    held_mib = sum(piece["memory_mib"] for piece in part["gpus"])
    used_mib = usage.get("gpu_memory_mib")
    cpus = usage.get("cpus")
    memory_mib = usage.get("memory_mib")
    uses = [
        None if used_mib is None or not held_mib else f"{size(used_mib)} of GPU memory",
        None if cpus is None else f"{cpus:.2f} CPUs",
        None if memory_mib is None else f"{size(memory_mib)} of memory",
    ]
    place = f" on {part['node']}" if part["node"] else ""
    cards = ", ".join(str(piece["index"]) for piece in part["gpus"])
    facts = [
        f"{part['role']} ({part['id']}): {part['state']}{place}",
        f"{size(held_mib)} of card {cards}" if cards else None,
        f"{when} {', '.join(filter(None, uses))}" if any(uses) else None,
        part["reason"] if part["state"] != "succeeded" else None,
    ]
    return "; ".join(filter(None, facts))


def exit_code_of(view: ActionView) -> int:
    """Give the exit code of an action that has not succeeded, or that of the rank which made it fail."""
    return (culprit_of(view) or view)["exit_code"] or 1
