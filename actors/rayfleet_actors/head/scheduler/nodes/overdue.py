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


def launches(books: Books, contact: Contact) -> list[tuple[Action, Reason]]:
    late = []
    for action in contact.actions.values():
        attempt = action.attempt
        if action.state != "starting" or attempt is None or attempt.intent:
            continue
        patience = _START_SECONDS if action.key in contact.activities else _ACKNOWLEDGE_SECONDS
        # Until its agent is back, a scheduler that has restarted does not know what was acknowledged.
        if books.clock.lasted("launch", action.key) > patience and contact.attached:
            sentence = f"its start on node {attempt.node} made no progress for {format_seconds(patience)}"
            late.append((action, Reason("node_fault", sentence)))
    return late


def stops(books: Books, contact: Contact) -> set[AttemptKey]:
    """Find the attempts that should have ended by now, among them those that were given up."""
    graces = dict.fromkeys(contact.strays, 0.0)
    for action in contact.actions.values():
        if action.attempt and action.attempt.intent and not holds_outputs(books, action):
            graces[action.key] = action.spec.stop_grace
    return {key for key, grace in graces.items() if books.clock.lasted("stop", key) > grace + _STOP_SECONDS}


def holds_outputs(books: Books, action: Action) -> bool:
    """Whether its node has the only copy of outputs that nobody has given up.

    The agent states a deadline, but by a clock of its own, so the time is measured here.
    """
    attempt = action.attempt
    if attempt is None or attempt.discard or not attempt.unsaved_until:
        return False
    return books.clock.lasted("unsaved", action.key) < books.config.settings.retention.unsaved
