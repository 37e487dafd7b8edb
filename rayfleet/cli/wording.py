"""Puts an action into a few words."""

import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rayfleet.cli.output import UNKNOWN, dollars, duration, moment, size, state, table
from rayfleet.cli.parts import summary_of
from rayfleet.protocol.function_workers import RUN_PROGRAM
from rayfleet.protocol.terminals import USERS_SHELL
from rayfleet.protocol.views import ENDED_STATES, ActionView, LossView, SavedView
from rayfleet.specs.units import counted, format_bytes, format_seconds, parse_seconds

NONE_MATCH = "No action matches. `rayfleet ps -a` lists them."
_DURATIONS = {
    "timeout",
    "stop_grace",
    "sync",
    "keep_warm",
    "keep_on_failure",
    "idle_timeout",
    "interval",
    "start_period",
    "window",
    "scale_down_delay",
    "scale_to_zero_pod_retention_period",
    "progress_deadline",
    "inactivity_ttl",
}


def action_table(views: Sequence[ActionView]) -> str:
    return table(("ID", "NAME", "STATE", "GPU", "USED", "NODE", "TIME", "DETAIL"), map(_row, views))


def _row(view: ActionView) -> tuple[object, ...]:
    return (
        view["id"],
        shortened(view["name"], 32),
        state(view["state"]),
        gpu_of(view),
        _used(view),
        view["node"],
        duration(seconds_of(view)),
        _detail(view),
    )


def field_value(name: str, value: object) -> object:
    """Spell a spec's value as a user would write it. Durations are stored as bare seconds."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float):
        return value
    if name not in _DURATIONS:
        return f"{value:.10g}"
    if name == "sync" and not value:
        return "off"
    short = format_seconds(value)
    return short if parse_seconds(short) == value else f"{value:.10g}s"


def field_lines(fields: Mapping[str, object], joint: str) -> list[str]:
    return [f"{name}{joint}{field_value(name, value)}" for name, value in fields.items()]


def shortened(text: str | None, most: int) -> str | None:
    return text if text is None or len(text) <= most else text[: most - 3] + "..."


def command_of(view: ActionView) -> str | None:
    command = view["spec"].get("command") or view["spec"].get("script")
    if command == USERS_SHELL:
        return "(a shell)"
    if isinstance(command, list) and RUN_PROGRAM in command:
        return "(an executor's worker)"
    return shlex.join(command) if isinstance(command, list) else command


def gpu_of(view: ActionView) -> str:
    """Say what GPU memory the action holds, or else what it asked for."""
    if view["gpus"]:
        sizes = Counter(size(share["memory_mib"]) for share in view["gpus"])
        return " + ".join(each if count == 1 else f"{count} x {each}" for each, count in sizes.items())
    each = view["spec"].get("gpu_memory")
    cards = view["spec"].get("gpus")
    if each:
        return str(each) if cards in (None, 1) else f"{cards} x {each}"
    if cards == "all":
        return "all cards"
    return counted(cards, "card") if cards else UNKNOWN


def place_of(view: ActionView) -> str:
    if not view["gpus"]:
        return str(view["node"])
    cards = ", ".join(str(share["index"]) for share in view["gpus"])
    noun = "cards" if len(view["gpus"]) > 1 else "card"
    if view["simulated"]:
        noun = f"simulated {noun}"
    return f"{view['node']} with {gpu_of(view)} of {noun} {cards}"


def seconds_of(view: ActionView) -> float | None:
    """Give how long the action has run or, until it starts, how long it has waited."""
    if view["state"] == "running" or view["state"] in ENDED_STATES:
        began = view["started_at"]
        return None if began is None else (view["ended_at"] or time.time()) - began
    ends = [attempt["ended_at"] for attempt in view["attempts"] if attempt["ended_at"]]
    return time.time() - max(ends, default=view["submitted_at"])


def progress_of(view: ActionView) -> str:
    progress = view["progress"] or {}
    step = [] if progress.get("step") is None else [f"step {progress['step']}"]
    metrics = [f"{name}={value:g}" for name, value in (progress.get("metrics") or {}).items()]
    # These come first, as `ps` cuts the line.
    not_finite = [f"{name}={word}" for name, word in progress.get("not_finite", {}).items()]
    return ", ".join(filter(None, [*step, progress.get("message"), *not_finite, *metrics]))


def input_lines(spec: Mapping[str, Any]) -> list[str]:
    return [f"{name}: {_source(text)}" for name, text in spec.get("inputs", {}).items()]


def _source(text: str) -> str:
    return f"uploaded ({text[:17]})" if text.startswith("tree:") else text


def extent_of(saved: SavedView) -> str:
    if saved["bytes"] and not saved["files"]:  # the first release did not count them
        return format_bytes(saved["bytes"])
    return f"{format_bytes(saved['bytes'])} in {counted(saved['files'], 'file')}"


def age_of(saved: SavedView) -> str:
    return f"{duration(time.time() - saved['at'])} ago"


def loss_of(lost: LossView) -> str:
    price = f" ({dollars(lost['cost'])})" if lost["cost"] else ""
    return f"{duration(lost['seconds'])} of work{price}"


def unsaved_of(view: ActionView) -> str | None:
    if view["unsaved_until"] is None:
        return None
    return f"its outputs are not saved; its node is kept for them until {moment(view['unsaved_until'])}"


def _trouble(view: ActionView) -> str:
    return "; ".join(filter(None, (unsaved_of(view), view["reason"])))


def standing(views: Sequence[ActionView]) -> str:
    """Say how a wait for these actions is going."""
    if len(views) == 1:
        detail = _trouble(views[0]) or progress_of(views[0])
        return f"{views[0]['id']} is {views[0]['state']}." + (f" {detail}" if detail else "")
    states = Counter(view["state"] for view in views)
    counts = ", ".join(f"{count} {name}" for name, count in sorted(states.items()))
    reasons = (view["reason"] for view in views if view["state"] == "pending" and view["reason"])
    return ". ".join(filter(None, (counts, next(reasons, None))))


def _used(view: ActionView) -> str:
    return size(view["peak" if view["state"] in ENDED_STATES else "usage"].get("gpu_memory_mib"))


def _detail(view: ActionView) -> str | None:
    detail = (
        _trouble(view) or progress_of(view) or shortened(command_of(view), 200) or view["spec"].get("image")
    )
    if parts := summary_of(view):
        detail = f"{parts}: {detail}"
    return detail if view["attempt"] == 1 else f"attempt {view['attempt']}: {detail}"
