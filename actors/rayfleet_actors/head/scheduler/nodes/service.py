"""Decides which transition is due for a node in service that Ray sees: silent, stuck, faulty or empty."""

from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.scheduler.nodes import overdue, standing
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.store.node_records import NodeRecord
from rayfleet_actors.protocol.messages import AttemptKey

_PROBLEM_SECONDS = 300  # for which an empty node may be closed by a problem that could pass
_PROOF_SECONDS = 300  # of running without a fault, which shows that a node's type is sound


class Service:
    def __init__(self, books: Books, nodes: Nodes, seen: Sightings, lifecycle: Lifecycle) -> None:
        self._books = books
        self._config = books.config
        self._nodes = nodes
        self._seen = seen
        self._lifecycle = lifecycle
        self._loaded_at = books.now()

    def follow(self, node: NodeRecord, contact: Contact) -> None:
        self._review_health(node, contact)
        for action, reason in overdue.launches(self._books, contact):
            self._lifecycle.give_up_launch(action, reason)
        stuck = overdue.stops(self._books, contact)
        if patience := self._patience_outlasted(node, contact):
            self._give_up_on_silence(node, format_seconds(patience))
        elif stuck:
            self._give_up_on_stops(node, contact, stuck)
        elif contact.actions or contact.strays:
            contact.busy_at = self._books.clock.steady()
        elif contact.attached or "taking_over" not in self._books.pauses:  # else it may only seem empty
            self._follow_empty(node, contact)

    def _review_health(self, node: NodeRecord, contact: Contact) -> None:
        health = contact.health
        if health.rests_until is not None and self._books.clock.steady() >= health.rests_until:
            health.rests_until = None
            self._nodes.refresh(node)
        # Only a new node speaks for its type: an old one may work though all that are rented now are bad.
        if not contact.has_proved_its_type and self._has_run_well(node, contact):
            contact.has_proved_its_type = True
            self._seen.note_sound_node(node.type)

    def _has_run_well(self, node: NodeRecord, contact: Contact) -> bool:
        if standing.trouble_of(contact):
            return False
        if contact.health.has_worked:
            return True
        is_running = any(action.state == "running" for action in contact.actions.values())
        return is_running and self._books.clock.lasted("running well", node.key) > _PROOF_SECONDS

    # Silence.

    def _patience_outlasted(self, node: NodeRecord, contact: Contact) -> float | None:
        """Give the deadline that its agent's silence has passed, if any. Unsaved outputs are waited for."""
        if contact.attached:
            return None
        silent_for = self._books.clock.lasted("silent", node.machine)
        holding = [
            action for action in contact.actions.values() if overdue.holds_outputs(self._books, action)
        ]
        patience = self._patience_with_silence(node, contact)
        return patience if silent_for > patience and not holding else None

    def _patience_with_silence(self, node: NodeRecord, contact: Contact) -> float:
        settings = self._config.settings
        is_head = standing.is_head(self._config, node)
        if "taking_over" in self._books.pauses and not is_head:
            # It may run actions that this head has yet to hear of, so it must be gone before any starts.
            return settings.join_timeout
        is_wanted = any(attempt.intent is None for _, attempt in contact.attempts())
        if is_wanted or is_head:
            return max(settings.lost_node_timeout, settings.orphan_timeout)
        return settings.lost_node_timeout

    def _give_up_on_silence(self, node: NodeRecord, patience: str) -> None:
        if standing.is_head(self._config, node):
            reason = Reason("node_lost", f"the head's agent did not answer for {patience}")
            self._nodes.abandon(node, list(self._nodes.contact(node).actions.values()), reason)
        elif node.leaving in ("stop", "restart"):
            self._nodes.move(node, "emptied_to_stop")
        else:
            if node.phase == "joining":
                fault = f"its agent did not answer for {patience}; see worker-*.err in Ray's logs"
                self._seen.note_bad_node(node.type, fault, pause_at_once=True)
            self._nodes.move(node, "agent_silent", patience)

    # Stops that are not carried out.

    def _give_up_on_stops(self, node: NodeRecord, contact: Contact, stuck: set[AttemptKey]) -> None:
        """End the machine, as nothing else proves that an attempt is gone. Its other actions leave first."""
        waiting = [action for action in contact.actions.values() if action.key in stuck]
        if standing.is_head(self._config, node):
            self._nodes.abandon(node, waiting, Reason("node_fault", "the head did not stop it in time"))
        elif node.leaving in (None, "drain"):
            # Nobody waits for a stray, so the actions beside it may finish.
            if waiting or not contact.actions:
                self._nodes.condemn(node, min(stuck).action)
        elif len(waiting) == len(contact.actions):
            self._follow_empty(node, contact)

    # Empty nodes.

    def _follow_empty(self, node: NodeRecord, contact: Contact) -> None:
        lacking = standing.lacking_abilities(contact) if contact.attached else None
        if standing.is_outdated(self._config, node):
            self._nodes.move(node, "type_outdated")
        elif node.leaving in ("stop", "restart"):
            self._nodes.move(node, "emptied_to_stop")
        elif node.leaving == "delete" or (node.leaving == "drain" and not node.kept):
            self._nodes.move(node, "emptied_to_end")
        elif lacking and not standing.is_head(self._config, node):
            self._end_outdated_agent(node, lacking)
        elif standing.is_replaceable(self._config, node) and (fault := self._lasting_fault(node, contact)):
            self._seen.note_bad_node(node.type, fault)
            self._nodes.move(node, "node_faulty", fault)  # the planner rents another if it needs one

    def _lasting_fault(self, node: NodeRecord, contact: Contact) -> str | None:
        status = contact.status
        if status is None:
            return None
        if status.fault or contact.health.is_bad:
            return standing.trouble_of(contact)
        if status.problem and self._books.clock.lasted("problem", node.key) > _PROBLEM_SECONDS:
            return status.problem
        return None

    def _end_outdated_agent(self, node: NodeRecord, lacking: str) -> None:
        if self._was_rented_since_loading(node):
            # Its successor would be set up in the same way, so renting one would only begin a loop.
            cause = (
                f"its last new node came with an older agent, which lacks {lacking}; "
                "have the cluster file install the head's rayfleet on workers, then run `rayfleet up`"
            )
            self._seen.note_older_agent(node.type, cause)
            self._nodes.move(node, "agent_outdated", lacking)
        elif node.kept:
            self._nodes.replace_outdated(node, lacking)
        else:
            self._nodes.move(node, "agent_outdated", lacking)  # the planner rents another if it needs one

    def _was_rented_since_loading(self, node: NodeRecord) -> bool:
        machine = self._seen.machines.get(node.machine or "")
        if machine and machine.launched_at is not None and machine.launched_at < self._loaded_at:
            return False
        return node.claimed_at >= self._loaded_at
