"""Decides what becomes of the call that a worker was running when its attempt ended."""

from typing import Literal, NamedTuple

from rayfleet.client.functions.errors import WorkerDied
from rayfleet.protocol.views import ActionView

MOST_LOSSES = 3  # the call is repeated after this many, and fails with the next
# The fleet did these on purpose and with notice, so they say nothing about the call.
_ORDERLY = (
    *("preempted", "consolidated", "spot_reclaimed", "node_drained", "node_outdated", "restart_requested"),
    *("overrun", "gpu_out_of_memory"),  # followed by another attempt only to give `auto` a larger slice
)

_KILLED = 128 + 9

Blame = Literal["nobody", "place", "call"]


class Ending(NamedTuple):
    action: str
    blame: Blame
    reason: str
    reason_code: str | None
    exit_code: int | None
    last_words: str

    def error(self, losses: int) -> WorkerDied:
        message = f"Worker {self.action} ended during this call: {self.reason.rstrip('.')}."
        if self.reason_code == "command_failed" and self.exit_code == _KILLED:
            message += " That is a KILL, as the kernel sends when a node runs out of memory; see `memory`."
        if self.blame == "place":
            message += f" The call has lost its worker {losses} times, so it may be the cause."
        return WorkerDied(self.with_log(message), self.action, self.reason_code, self.exit_code)

    def with_log(self, message: str) -> str:
        return f"{message}\nThe end of its log:\n{self.last_words}" if self.last_words else message


def ending_of(view: ActionView, attempt: int, last_words: str) -> Ending:
    """Explain the end of this attempt, from a view of its action that has ended or moved on to another."""
    if view["attempt"] == attempt:
        # A worker that lapsed was not kept because its client slept, or could not reach the head.
        blame: Blame = "place" if view["reason_code"] == "lease_expired" else "call"
        reason = view["reason"] or view["state"]
        return Ending(view["id"], blame, reason, view["reason_code"], view["exit_code"], last_words)
    for past in view["attempts"]:
        if past["attempt"] == attempt:
            blame = "nobody" if past["reason_code"] in _ORDERLY else "place"
            return Ending(view["id"], blame, past["reason"] or "", past["reason_code"], past["exit_code"], "")
    return Ending(view["id"], "place", "it was started again", None, None, "")
