"""Every change of state that an action may go through, and what triggers it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from rayfleet.protocol.views import ENDED_STATES, State
from rayfleet_actors.head.scheduler.errors import IllegalTransition

Trigger = Literal[
    "placed",
    "started",
    "completed",
    "attempt_failed",
    "attempt_stopped",
    "requeued",
    "cancelled",
    "ruled_out",
    "revived",
]


@dataclass(frozen=True)
class Transition:
    sources: Collection[State]
    target: State


_PLACED: tuple[State, ...] = ("starting", "running")

# An action is born pending. It leaves the placed states only once its attempt's resources are free.
TRANSITIONS: Mapping[Trigger, Transition] = {
    # The planner has found room for it, it goes to a pool, or a restored head finds it on a node.
    "placed": Transition(["pending"], "starting"),
    # Its agent says that its command runs. A lease runs none, and starts once it may be joined.
    "started": Transition(["starting"], "running"),
    # Its command has exited with code 0.
    "completed": Transition(_PLACED, "succeeded"),
    # Its attempt has ended badly, and no other is to follow.
    "attempt_failed": Transition(_PLACED, "failed"),
    # Its attempt has ended on an order to stop it for good.
    "attempt_stopped": Transition(_PLACED, "stopped"),
    # Its attempt has ended and another follows: a retry, a preemption, a lost node or a restart.
    "requeued": Transition(_PLACED, "pending"),
    # It is stopped while it waits: by a user, or because of a dependency or its group.
    "cancelled": Transition(["pending"], "stopped"),
    # It turns out, while it waits, that it can never start.
    "ruled_out": Transition(["pending"], "failed"),
    # A user restarts it after its end, or its group starts again.
    "revived": Transition(ENDED_STATES, "pending"),
}


def next_state(id: str, state: State, trigger: Trigger) -> State:
    """Look up where a trigger leads. Raises IllegalTransition if it cannot happen in this state."""
    transition = TRANSITIONS[trigger]
    if state not in transition.sources:
        raise IllegalTransition(f"action {id}", state, trigger)
    return transition.target
