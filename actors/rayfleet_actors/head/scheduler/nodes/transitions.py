"""Every change of phase that a node may go through, what triggers it, and how it is put into words.

    claiming -> joining -> ready -> draining -> stopping -> stopped -> claiming
    any of these -> terminating -> (no record)

A record stores the trigger that explains its phase, so renaming a trigger takes a migration.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, cast

from rayfleet_actors.head.scheduler.errors import IllegalTransition
from rayfleet_actors.head.store.node_records import IN_SERVICE, NodeRecord, Phase

Trigger = Literal[
    "needed",
    "added",
    "replacing",
    "found",
    "claim_placed",
    "agent_reported",
    "drain_asked",
    "stop_asked",
    "restart_asked",
    "delete_asked",
    "spot_notice",
    "stop_ignored",
    "emptied_to_stop",
    "cloud_stopped",
    "resumed",
    "restart_stalled",
    "restart_abandoned",
    "emptied_to_end",
    "deleted_outright",
    "deleted_by_force",
    "in_the_way",
    "type_outdated",
    "agent_outdated",
    "agent_silent",
    "missing_too_long",
    "card_faulty",
    "node_faulty",
    "claim_deleted",
    "claim_unneeded",
    "claim_refused",
    "claim_stalled",
    "keeping_ended",
    "unneeded",
    "idle",
    "machine_lost",
    "head_replaced",
    "machine_vanished",
    "cloud_confirmed",
]


@dataclass(frozen=True)
class Transition:
    sources: Collection[Phase | None]  # None is a node that has no record yet
    target: Phase | None  # None drops the record
    event: str  # the `state` of the `node.state` event
    sentence: str | None = None  # `{}` stands for the record's detail
    keeps_cause: bool = False  # it only carries out what an earlier trigger began


OUTDATED_TYPE = "of a type that the cluster file has changed or removed"
OVERDUE = "the cloud has not confirmed that, so it may still be billed; look in the cloud's console"

_NEW = [None]
_CLAIMING: list[Phase] = ["claiming"]

TRANSITIONS: Mapping[Trigger, Transition] = {
    # The planner wants another node of this type.
    "needed": Transition(_NEW, "claiming", "claiming"),
    # A user has run `nodes add`.
    "added": Transition(_NEW, "claiming", "claiming"),
    # It takes the name of a node that a user added, and whose agent is outdated.
    "replacing": Transition(_NEW, "claiming", "claiming"),
    # Its machine is there already: the head, or one with actions whose record could not be read.
    "found": Transition(_NEW, "joining", "held", "its agent is starting"),
    # Ray has placed its claim on a machine.
    "claim_placed": Transition(_CLAIMING, "joining", "held", "its agent is starting"),
    # Its agent has described the node for the first time.
    "agent_reported": Transition(["joining"], "ready", "ready"),
    # A user has run `nodes drain`, `stop`, `restart` or `delete`. Its actions are requeued first.
    "drain_asked": Transition(IN_SERVICE, "draining", "draining", "drained"),
    "stop_asked": Transition(IN_SERVICE, "draining", "draining", "being stopped"),
    "restart_asked": Transition(IN_SERVICE, "draining", "draining", "being restarted"),
    "delete_asked": Transition(IN_SERVICE, "draining", "draining", "being deleted"),
    # Its agent has seen the cloud's notice.
    "spot_notice": Transition(IN_SERVICE, "draining", "draining", "about to be reclaimed by the cloud ({})"),
    # An attempt has not ended, long after the order to stop it. Its other actions are requeued first.
    "stop_ignored": Transition(
        IN_SERVICE, "draining", "draining", "being ended, as it cannot stop action {}"
    ),
    # Its last action has gone or is given up, and it is to be stopped or restarted.
    "emptied_to_stop": Transition(["draining"], "stopping", "stopping", keeps_cause=True),
    # The cloud lists its machine as stopped.
    "cloud_stopped": Transition(["stopping"], "stopped", "stopped", "stopped on request"),
    # It is stopped, and a user has asked for a restart.
    "resumed": Transition(["stopped"], "claiming", "claiming"),
    # Its machine has not come back within join_timeout.
    "restart_stalled": Transition(
        _CLAIMING, "stopping", "stopping", "being stopped, as it did not start again"
    ),
    # The cloud lists that machine as stopped.
    "restart_abandoned": Transition(["stopping"], "stopped", "stopped", "it did not start again in time"),
    # Its last action has gone or is given up, and it is not to come back.
    "emptied_to_end": Transition(["draining"], "terminating", "terminating", keeps_cause=True),
    # A user has deleted a machine that is not in service.
    "deleted_outright": Transition(
        [None, "claiming", "stopping", "stopped"], "terminating", "terminating", "being deleted"
    ),
    # A user has run `nodes delete --force`, which waits for no action.
    "deleted_by_force": Transition(IN_SERVICE, "terminating", "terminating", "being deleted by force"),
    # Ray keeps giving this spare machine the claim that should start a stopped one.
    "in_the_way": Transition(
        _NEW, "terminating", "terminating", "idle, and in the way of a node that is restarting"
    ),
    # It is empty, and the cluster file describes its type otherwise, or not at all.
    "type_outdated": Transition([*_CLAIMING, *IN_SERVICE], "terminating", "terminating", OUTDATED_TYPE),
    # It is empty, and its agent cannot do all that this scheduler may order.
    "agent_outdated": Transition(
        IN_SERVICE, "terminating", "terminating", "being replaced, as its agent lacks {}"
    ),
    # Ray sees it, but its agent has been silent for too long.
    "agent_silent": Transition(IN_SERVICE, "terminating", "terminating", "its agent did not answer for {}"),
    # Ray has not seen it for too long.
    "missing_too_long": Transition(IN_SERVICE, "terminating", "terminating", "it stopped answering"),
    # The planner gives it back with a bad card. Left to idle, it would be handed to the next claim.
    "card_faulty": Transition(IN_SERVICE, "terminating", "terminating", "{}"),
    # It is empty, and has failed attempts in a row, or its agent reports a fault or a problem that lasts.
    "node_faulty": Transition(IN_SERVICE, "terminating", "terminating", "faulty: {}"),
    # A user has deleted it before it had a machine.
    "claim_deleted": Transition(["claiming", "terminating"], None, "withdrawn", "deleted on request"),
    # The planner withdraws the claim: nothing waits for it now, or its type cannot be launched.
    "claim_unneeded": Transition(_CLAIMING, None, "withdrawn", "no longer needed"),
    "claim_refused": Transition(_CLAIMING, None, "withdrawn", "{}"),
    # No machine of its type has been on its way for a minute.
    "claim_stalled": Transition(
        _CLAIMING, None, "withdrawn", "no machine came, so the purchase is planned again"
    ),
    # The time for which a user added it is over.
    "keeping_ended": Transition(_CLAIMING, None, "withdrawn", "its lease ended before a machine came"),
    # The planner gives it back to Ray: before its agent has reported, or after its linger.
    "unneeded": Transition(IN_SERVICE, None, "released", "no longer needed"),
    "idle": Transition(IN_SERVICE, None, "released", "it has no action"),
    # It does not answer, and the cloud lists its machine as stopped, or not at all.
    "machine_lost": Transition(IN_SERVICE, None, "lost", "the cloud no longer runs it"),
    # It was the head, and Ray has not seen it for too long.
    "head_replaced": Transition(IN_SERVICE, None, "lost", "it is no longer the head"),
    # It was to be restarted, but the cloud no longer lists its machine.
    "machine_vanished": Transition(_CLAIMING, None, "gone", "its machine no longer exists"),
    # It was out of service, and the cloud no longer lists its machine.
    "cloud_confirmed": Transition(["stopping", "stopped", "terminating"], None, "gone", keeps_cause=True),
}


def transition_for(key: str, phase: Phase | None, trigger: Trigger) -> Transition:
    """Look up what a trigger does. Raises IllegalTransition if it cannot happen in this phase."""
    transition = TRANSITIONS[trigger]
    if phase not in transition.sources:
        raise IllegalTransition(f"node {key}", phase, trigger)
    return transition


def sentence_for(node: NodeRecord) -> str | None:
    """Put into words why a node is in its phase."""
    transition = TRANSITIONS.get(cast(Trigger, node.cause))
    if transition is None:
        return node.detail
    return transition.sentence and transition.sentence.format(node.detail)
