"""An action, as `show` gives it."""

import json

from rayfleet.planning.placement import sizing
from rayfleet.protocol.views import ActionView, AttemptView, Usage
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.records import Action, Attempt

_ATTEMPTS_SHOWN = 20
_JUDGED_AFTER = 300  # seconds of running, before which a peak says little


def action_view(
    action: Action, history: History, now: float, reason: str | None, has_outputs: bool
) -> ActionView:
    spec, attempt, placed = json.loads(action.spec_json), action.attempt, action.placed
    attempts = (
        history.attempts(action.id, _ATTEMPTS_SHOWN) if action.number > 1 else [attempt] if attempt else []
    )
    return ActionView(
        id=action.id,
        name=spec.get("name"),
        project=spec.get("project"),
        labels=spec.get("labels", {}),
        user=action.user,
        service=action.service,
        lease=action.lease,
        state=action.state,
        reason=reason,
        reason_code=None,
        attempt=action.number,
        exit_code=attempt.exit_code if attempt else None,
        node=attempt.node if attempt else None,
        gpus=attempt.slices if attempt else [],
        simulated=bool(attempt and attempt.simulated),
        submitted_at=action.submitted_at,
        started_at=attempt.started_at if attempt else None,
        ended_at=action.ended_at,
        usage=placed.usage if placed else Usage(),
        peak=attempt.peak if attempt else Usage(),
        cost=history.cost(action.id, now) if attempts else 0.0,
        advice=_advice(action, attempt, now) if attempt and spec.get("gpu_memory") != "auto" else None,
        notices=attempt.notices if attempt else [],
        container=attempt.container if attempt else None,
        ports=placed.ports if placed else [],
        healthy=placed.healthy if placed else None,
        progress=attempt.progress if attempt else None,
        has_outputs=has_outputs,
        attempts=[_attempt_view(each) for each in attempts],
        spec=spec,
    )


def _advice(action: Action, attempt: Attempt, now: float) -> str | None:
    settled = action.state == "running" and now - (attempt.started_at or now) > _JUDGED_AFTER
    if not attempt.slices or not (settled or action.state == "succeeded"):
        return None
    return sizing.advice(
        max(slice["memory_mib"] for slice in attempt.slices), attempt.peak.get("card_memory_mib")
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
        reason_code=None,
    )
