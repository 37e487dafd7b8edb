"""Why an attempt or an action ends: a code for programs and for decisions, and a sentence for people."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from rayfleet.protocol.views import EndingCode
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import AttemptStatus, Outcome


class Reason(NamedTuple):
    code: EndingCode
    sentence: str


LOSSES: Collection[EndingCode] = ("attempt_lost", "node_lost", "gpu_lost")  # those that come without notice

_CODE_OF_OUTCOME: Mapping[Outcome | None, EndingCode] = {
    "exited": "command_failed",
    "stopped": "stop_requested",  # seen only if the interruption's own reason is not on record
    "launch_failed": "launch_failed",
    "node_fault": "node_fault",
    "timeout": "timeout",
    "overrun": "overrun",
    "gpu_out_of_memory": "gpu_out_of_memory",
    "out_of_memory": "out_of_memory",
    "unhealthy": "unhealthy",
    "gpu_lost": "gpu_lost",
    "lost": "attempt_lost",
}
_CODE_AFTER_EXIT_0: Mapping[Outcome | None, EndingCode] = {
    **_CODE_OF_OUTCOME,
    "exited": "completed",
    "launch_failed": "outputs_not_saved",  # an agent reports a success whose results are lost in this way
}


def reason_of(status: AttemptStatus) -> Reason:
    """Put an agent's account of an ending into the scheduler's words."""
    codes = _CODE_AFTER_EXIT_0 if status.exit_code == 0 else _CODE_OF_OUTCOME
    sentence = status.reason or f"exited with code {status.exit_code}"
    return Reason(codes.get(status.outcome, "unknown"), sentence)


def is_node_to_blame(reason: Reason) -> bool:
    return reason.code in LOSSES or reason.code == "node_fault"


def blame_dependency(dependency: Action) -> Reason:
    if dependency.state == "failed":
        return Reason("dependency_failed", f"{dependency.id}, which it depends on, failed")
    return Reason("dependency_stopped", f"{dependency.id}, which it depends on, was stopped")


def blame_member(member: Action, has_failed: bool, cause: str) -> Reason:
    code: EndingCode = "group_member_failed" if has_failed else "group_member_stopped"
    fate = "failed" if has_failed else "was stopped"
    if member.rank is None:
        return Reason(code, f"{member.id}, of its group, {fate}")
    return Reason(code, f"rank {member.rank} ({member.id}) {fate}: {cause}")


def blame_parent(parent: Action, ending: Reason) -> Reason:
    return Reason("parent_ended", f"the attempt of {parent.id} that it was part of ended: {ending.sentence}")


def restart_with(member: Action) -> Reason:
    return Reason("group_restarted", f"{member.id}, of its group, starts again")
