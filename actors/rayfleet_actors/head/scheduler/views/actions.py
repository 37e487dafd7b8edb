"""An action, as `show` and `why` give it."""

import json
from typing import Any

from rayfleet.planning.placement import sizing
from rayfleet.protocol.views import ActionView, AttemptView, SavedView, SlowedView, Usage
from rayfleet.specs.cautions import cautions
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.scheduler.views.families import role_of
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.records import Action, Attempt

_ATTEMPTS_SHOWN = 20
_JUDGED_AFTER = 300  # seconds of running, before which a peak says little
_OPENINGS = {"succeeded": "It", "failed": "It", "stopped": "It was"}


def action_view(action: Action, history: History, now: float, snapshot: Snapshot | None) -> ActionView:
    """Show an action as it is recorded. What a pending one waits for now is the queue's to add."""
    spec = _spec_as_given(action)
    attempts = _latest_attempts(action, history)
    view = ActionView(
        id=action.id,
        name=spec.get("name"),
        project=spec.get("project"),
        labels=spec.get("labels") or {},
        user=action.user,
        service=action.service,
        lease=action.lease,
        parent=action.parent,
        role=role_of(action),
        parts=[],
        state=action.state,
        reason=action.reason,
        reason_code=action.reason_code or (None if action.ended_at is None else "unknown"),
        attempt=action.number,
        exit_code=None,
        node=None,
        gpus=[],
        gpu_limit=None,
        simulated=False,
        submitted_at=action.submitted_at,
        started_at=None,
        ended_at=action.ended_at,
        usage=Usage(),
        peak=Usage(),
        cost=history.cost(action.id, now) if attempts else 0.0,
        advice=None,
        slowed=None,
        notices=cautions(spec, action.service is not None),
        container=None,
        ports=[],
        healthy=None,
        progress=None,
        has_outputs=snapshot is not None and bool(snapshot.files or snapshot.size),
        saved=_saved_view(snapshot) if snapshot else None,
        unsaved_until=None,
        kept_until=None,
        attempts=[_attempt_view(attempt) for attempt in attempts],
        spec=spec,
    )
    if action.attempt:
        _add_attempt(view, action, action.attempt)
        if spec.get("gpu_memory") != "auto":
            view["advice"] = _advice(action, action.attempt, now)
    return view


def describe_state(action: Action, slowed: SlowedView | None) -> str:
    """Say where an action that is not pending stands, and what busy neighbours have to do with it."""
    if action.placed and action.placed.kept_until and not action.placed.unsaved_until:
        return f"On node {action.placed.node}, it {action.reason}."
    opening = _OPENINGS.get(action.state, "It is")
    where = f" on node {action.attempt.node}" if action.attempt else ""
    why = f": {action.reason.rstrip('.')}" if action.reason else ""
    sentences = [f"{opening} {action.state}{where}{why}."]
    if action.placed and action.placed.placement_note:
        sentences.append(action.placed.placement_note)
    if slowed:
        sentences += [slowed["sentence"], slowed["advice"]]
    return " ".join(sentences)


def _spec_as_given(action: Action) -> dict[str, Any]:
    """Give the stored fields of its spec, or none if clients could not rely on their types."""
    if action.spec_defect:
        return {}
    fields: dict[str, Any] = json.loads(action.spec_json)
    return fields


def _latest_attempts(action: Action, history: History) -> list[Attempt]:
    if action.number > 1:
        return history.attempts(action.id, _ATTEMPTS_SHOWN)
    return [action.attempt] if action.attempt else []


def _add_attempt(view: ActionView, action: Action, attempt: Attempt) -> None:
    view["exit_code"] = attempt.exit_code
    view["node"] = attempt.node
    view["gpus"] = attempt.slices
    view["gpu_limit"] = attempt.gpu_limit
    view["simulated"] = attempt.simulated
    view["started_at"] = attempt.started_at
    view["peak"] = attempt.peak
    view["notices"] += attempt.notices
    view["container"] = attempt.container
    view["progress"] = attempt.progress
    if action.placed:
        view["usage"] = attempt.usage
        view["ports"] = attempt.ports
        view["healthy"] = attempt.healthy
        view["unsaved_until"] = attempt.unsaved_until
        view["kept_until"] = attempt.kept_until


def _advice(action: Action, attempt: Attempt, now: float) -> str | None:
    running_for = now - (attempt.started_at or now)
    settled = action.state == "succeeded" or (action.state == "running" and running_for > _JUDGED_AFTER)
    if not settled or not attempt.slices:
        return None
    held_mib = max(slice["memory_mib"] for slice in attempt.slices)
    return sizing.advice(held_mib, attempt.peak.get("card_memory_mib"))


def _saved_view(snapshot: Snapshot) -> SavedView:
    return SavedView(
        tree=snapshot.tree,
        at=snapshot.taken_at,
        attempt=snapshot.attempt,
        bytes=snapshot.size,
        files=snapshot.files,
        unasked=snapshot.unasked,
    )


def _attempt_view(attempt: Attempt) -> AttemptView:
    return AttemptView(
        attempt=attempt.number,
        node=attempt.node,
        gpus=attempt.slices,
        placed_at=attempt.placed_at,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        exit_code=attempt.exit_code,
        reason=attempt.reason,
        reason_code=attempt.reason_code or (None if attempt.ended_at is None else "unknown"),
        lost=attempt.lost,
    )
