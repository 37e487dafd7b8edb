"""Decides what an attempt has ended of, when its agent says one thing and the scheduler meant another."""

from typing import NamedTuple

from rayfleet_actors.head.scheduler.actions.keeping import failure_among, standing_failure
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.reasons import Reason, is_node_to_blame
from rayfleet_actors.head.store.records import Action, Attempt, Intent


class Verdict(NamedTuple):
    intent: Intent | None  # None if it ended by itself
    reason: Reason
    exit_code: int | None


def verdict_on(actions: Actions, action: Action, reported: Reason, exit_code: int | None) -> Verdict:
    attempt = action.placed
    assert attempt is not None
    if kept := standing_failure(attempt):
        return Verdict("fail", Reason(kept["code"], kept["reason"]), kept["exit_code"])
    if attempt.intent is None or _ending_stands(action, attempt, reported):
        return Verdict(None, reported, exit_code)
    stops_all_ranks = attempt.intent == "stop" and action.rank == 0
    if stops_all_ranks and (failure := failure_among(actions.ranks(action))):
        return Verdict("fail", failure, exit_code)
    return Verdict(attempt.intent, Reason(attempt.reason_code or "unknown", attempt.reason or ""), exit_code)


def _ending_stands(action: Action, attempt: Attempt, reason: Reason) -> bool:
    """Whether an attempt's own ending counts, although the scheduler meant to interrupt it."""
    if reason.code == "completed":
        return not (
            attempt.intent == "restart" or action.group_id or action.worker or action.spec.keep_running
        )
    if action.lease:  # its owner releases it on seeing a worker die, which may be before the node says why
        return reason.code in ("overrun", "out_of_memory", "gpu_lost")
    # A member's loss may be reported after the failures that it has caused.
    return attempt.reason_code == "group_restarted" and is_node_to_blame(reason)
