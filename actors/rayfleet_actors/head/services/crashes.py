"""Counts the crashes of a version's replicas, and halts a version that has had too many."""

from rayfleet.protocol.views import ActionView
from rayfleet_actors.head.artifacts.log_reading import last_words
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.services.records import Slot, Version
from rayfleet_actors.protocol.messages import AttemptKey

MOST_CRASHES = 20  # in a row; with their pauses, about an hour
# Not `node_lost`, with which a replica that kills its node ends under `on_node_loss: fail`.
_NOT_ITS_FAULT = ("stop_requested", "node_fault", "node_drained", "spot_reclaimed", "preempted")


def crash_of(replica: ActionView, logs: Logs) -> str | None:
    """Say what an ended replica died of, or give None if that is no reason to doubt its version."""
    if replica["reason_code"] in _NOT_ITS_FAULT:
        return None
    lines = last_words(logs, AttemptKey(replica["id"], replica["attempt"]))
    logged = f", after it logged {lines[-1]!r}" if lines else ""
    return f"replica {replica['id']} ended: {replica['reason']}{logged}"


def count_crash(version: Version, slot: Slot, cause: str, now: float, kills_nodes: bool) -> None:
    """Replicas that were started side by side count once, however many of them crash."""
    in_a_row = slot.crashes_before + 1
    version.crashes = max(version.recent_crashes(now), in_a_row)
    version.crashed_at = now
    version.crash = cause
    if kills_nodes:
        version.halted = f"may be what kills its nodes: {cause}"
    elif in_a_row >= MOST_CRASHES:
        version.halted = f"lost {in_a_row} replicas in a row: {cause}"
