"""Finds the launches and the stops that an agent has not carried out in time.

An agent has shorter deadlines of its own. These are for the one that answers, but does nothing.
"""

from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import AttemptKey

_ACKNOWLEDGE_SECONDS = 300
_START_SECONDS = 4 * 3600  # without news; a package may compile in silence for hours
_STOP_SECONDS = 600  # without news, beyond its stop_grace
_UNTOLD_STOP_SECONDS = 4 * 3600  # an agent without the ability `data` gives no news of an upload
_CATCHING_UP_SECONDS = 60  # for an agent that is back, and may only now have had the order


def launches(books: Books, contact: Contact) -> list[tuple[Action, Reason]]:
    late = []
    for action in contact.actions.values():
        attempt = action.attempt
        if action.state != "starting" or attempt is None or attempt.intent:
            continue
        patience = _START_SECONDS if action.key in contact.activities else _ACKNOWLEDGE_SECONDS
        if _has_missed(contact, books.clock.started_at("launch", action.key) + patience):
            sentence = f"its start on node {attempt.node} made no progress for {format_seconds(patience)}"
            late.append((action, Reason("node_fault", sentence)))
    return late


def stops(books: Books, contact: Contact) -> set[AttemptKey]:
    """Find the attempts that should have ended by now, among them those that were given up."""
    graces = dict.fromkeys(contact.strays, 0.0)
    for action in contact.actions.values():
        if action.attempt and action.attempt.intent and not holds_outputs(books, action):
            graces[action.key] = action.spec.stop_grace
    tells_progress = contact.status is None or "data" in contact.status.abilities
    patience = _STOP_SECONDS if tells_progress else _UNTOLD_STOP_SECONDS
    return {
        key
        for key, grace in graces.items()
        if _has_missed(contact, books.clock.started_at("stop", key) + patience, grace)
    }


def _has_missed(contact: Contact, deadline: float, grace: float = 0.0) -> bool:
    """Judge by the agent's latest report, as the scheduler itself may have been stalled since."""
    caught_up_at = contact.changed_at + _CATCHING_UP_SECONDS
    return contact.attached and contact.heard_at > max(deadline, caught_up_at) + grace


def holds_outputs(books: Books, action: Action) -> bool:
    """Whether its node has the only copy of outputs that nobody has given up.

    The agent states a deadline, but by a clock of its own, so the time is measured here.
    """
    attempt = action.attempt
    if attempt is None or attempt.discard or not attempt.unsaved_until:
        return False
    return books.clock.lasted("unsaved", action.key) < books.config.settings.retention.unsaved
