"""Makes every change of a node's record. Other modules decide on a change, and ask for it here."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

from rayfleet.protocol.views import EndingCode
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.scheduler.cluster import CLAIM_PREFIX
from rayfleet_actors.head.scheduler.nodes import standing, telling, timekeeping
from rayfleet_actors.head.scheduler.nodes.picture import Picture
from rayfleet_actors.head.scheduler.nodes.transitions import OVERDUE, Trigger, sentence_for, transition_for
from rayfleet_actors.head.store.node_records import IN_SERVICE, Leaving, NodeRecord
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import NodeStatus

_ASKED: Mapping[Leaving, Trigger] = {
    "drain": "drain_asked",
    "stop": "stop_asked",
    "restart": "restart_asked",
    "delete": "delete_asked",
}


class Nodes:
    """Stores, announces and logs each change of a node, and tells the planner of it.

    A record is a snapshot. Every method acts on the present record with the same key, so a stale or an
    altered copy cannot be written back.
    """

    def __init__(self, books: Books, lifecycle: Lifecycle, new_id: Callable[[], str]) -> None:
        self._books = books
        self._lifecycle = lifecycle
        self._new_id = new_id
        lifecycle.losses.on_node_closed = self._close
        lifecycle.on_keep_warm = self._keep_warm
        self._shelf = books.store.shelf("nodes")
        self._picture = Picture(books)
        self._records: dict[str, NodeRecord] = {}
        self._by_machine: dict[str, NodeRecord] = {}
        self._missing: set[str] = set()
        self.missing: Set[str] = self._missing  # the keys of those whose machines Ray does not see
        for key, stored in self._shelf.items():
            self._load(key, stored)
        # Such a row is left as it is, for whoever wants to know what became of it.
        self.some_unreadable = len(self._records) < len(self._shelf.keys())

    def _load(self, key: str, stored: object) -> None:
        try:
            node = replace(NodeRecord.load(stored), key=key)
        except ValueError as error:
            self._books.store.report_unreadable(f"a record of the node {key!r}", error)
        else:
            self._remember(node)

    def __iter__(self) -> Iterator[NodeRecord]:
        return iter(self._records.values())

    def get(self, key: str) -> NodeRecord | None:
        return self._records.get(key)

    def on(self, machine: str) -> NodeRecord | None:
        return self._by_machine.get(machine)

    def contact(self, node: NodeRecord) -> Contact:
        assert node.machine is not None, f"{node.key} has no machine"
        return self._books.contact(node.machine)

    def why_closed(self, node: NodeRecord) -> str | None:
        missing = node.key in self._missing
        return standing.why_closed(self._books.config, node, self.contact(node), missing)

    def is_only_warm(self, node: NodeRecord) -> bool:
        """Say whether it stands empty, and is kept for an action's `keep_warm`."""
        is_warm = node.warm_until is not None and node.phase == "ready"
        return is_warm and not node.kept and not self.contact(node).actions

    def silent_for(self, node: NodeRecord) -> float:
        contact = self.contact(node)
        has_spoken = contact.heard_at > -math.inf
        return self._books.clock.steady() - (contact.heard_at if has_spoken else contact.changed_at)

    def draft(self, type: str) -> NodeRecord:
        """Make a record that is not stored yet. It counts once `add` is called with it."""
        key = f"node-{self._new_id()}"
        return NodeRecord(key, type, claim=self._claim_name(), since=self._books.now())

    def _claim_name(self) -> str:
        return CLAIM_PREFIX + self._new_id()

    # Changes of phase.

    def add(self, draft: NodeRecord, trigger: Trigger, purpose: str | None = None) -> None:
        """Take in a new node. `purpose` says, for the log, what it is rented for."""
        assert draft.key not in self._records, f"{draft.key} is known already"
        self._apply(draft, trigger, purpose=purpose)

    def adopt(self, type: str, machine: str, ip: str | None) -> None:
        """Take in a machine that is there already, with whatever is placed on it."""
        self._apply(self._bound(self.draft(type), machine, ip), "found")

    def move(self, node: NodeRecord, trigger: Trigger, detail: str | None = None) -> None:
        """Apply a trigger that changes nothing but the phase and its cause."""
        self._apply(self._records[node.key], trigger, detail)

    def bind(self, node: NodeRecord, machine: str, ip: str, claim: str) -> None:
        """Give a node the machine on which Ray has placed this claim."""
        self._books.contacts.pop(machine, None)
        self._apply(self._bound(replace(self._records[node.key], claim=claim), machine, ip), "claim_placed")

    def _bound(self, node: NodeRecord, machine: str, ip: str | None) -> NodeRecord:
        hardware = standing.hardware_of(self._books.config, node.type)
        return replace(node, machine=machine, ip=ip, hardware=hardware, claimed_at=node.since)

    def hear(self, machine: str, status: NodeStatus) -> None:
        """Take in an agent's account of its node."""
        contact = self._books.contact(machine)
        had_fault = contact.status is not None and contact.status.fault
        contact.status = status
        node = self.on(machine)
        if node is None or not node.in_service:
            return
        if status.spot_notice and node.leaving != "delete":
            node = self._apply(replace(node, leaving="delete"), "spot_notice", status.spot_notice)
            self._vacate(node, "spot_reclaimed")
        elif node.phase == "joining":
            self._picture.note_new(node, status)
            self._apply(node, "agent_reported")
        elif status.fault and not had_fault:
            self._close(machine)
        else:
            self.refresh(node)

    def _vacate(self, node: NodeRecord, code: EndingCode) -> None:
        reason = Reason(code, f"node {node.machine} is {sentence_for(node)}")
        for action in list(self.contact(node).actions.values()):
            self._lifecycle.vacate(action, reason)

    def condemn(self, node: NodeRecord, action: str) -> None:
        """Begin to end a node that does not stop this action."""
        node = self._apply(replace(self._records[node.key], leaving="delete"), "stop_ignored", action)
        self._vacate(node, "node_fault")

    def detach(self, machine: str) -> None:
        """Note that the conversation with the agent of a node or pool has broken off."""
        contact = self._books.contacts.get(machine)
        if contact is None or not contact.attached:
            return
        contact.attached = False
        contact.changed_at = self._books.clock.steady()
        if node := self.on(machine):
            self.refresh(node)

    def drain(self, node: NodeRecord, then: Leaving) -> None:
        """Requeue its actions, at a user's request. `then` says what happens once it is empty."""
        node = self._apply(replace(self._records[node.key], leaving=then), _ASKED[then])
        self._requeue_actions(node)

    def delete_by_force(self, node: NodeRecord) -> None:
        """End its machine without waiting for its actions. They are requeued once it is gone."""
        node = self._apply(replace(self._records[node.key], leaving="delete"), "deleted_by_force")
        for action, _ in self.contact(node).attempts():
            self._lifecycle.give_up_outputs(action)
        self._requeue_actions(node)

    def _requeue_actions(self, node: NodeRecord) -> None:
        reason = Reason("node_drained", f"node {node.machine} is {sentence_for(node)}")
        for action in list(self.contact(node).actions.values()):
            # Whoever used its terminal would not want a new one that nobody is attached to.
            is_a_shell = action.spec.tty and action.spec.on_node_loss == "fail"
            self._lifecycle.interrupt(action, "fail" if is_a_shell else "requeue", reason)

    def delete(self, node: NodeRecord) -> None:
        """End the machine of a node that is not in service."""
        self._apply(replace(self._records[node.key], leaving="delete"), "deleted_outright")

    def resume(self, node: NodeRecord) -> None:
        """Claim a stopped node's machine again."""
        node = replace(self._records[node.key], leaving=None, claim=self._claim_name())
        if not node.kept or (node.keep_until or math.inf) <= self._books.clock.before_step():
            # It must come back, even if no action waits for it.
            node = replace(node, kept=True, keep_until=None, keep_idle=node.keep_idle or 0)
        self._apply(node, "resumed")

    def give_up_restart(self, node: NodeRecord) -> None:
        self._apply(replace(self._records[node.key], leaving="stop"), "restart_stalled")

    def replace_outdated(self, node: NodeRecord, lacking: str) -> None:
        """End a node that a user added, and claim another with its name and the rest of its time."""
        node = self._records[node.key]
        self._apply(replace(node, name=None, kept=False, keep_until=None), "agent_outdated", lacking)
        successor = replace(
            self.draft(node.type),
            name=node.name,
            kept=True,
            keep_until=node.keep_until,
            keep_idle=node.keep_idle,
        )
        self.add(successor, "replacing", purpose=f"in place of {node.machine}")

    def _apply(
        self, node: NodeRecord, trigger: Trigger, detail: str | None = None, purpose: str | None = None
    ) -> NodeRecord:
        source = node.phase if node.key in self._records else None
        transition = transition_for(node.key, source, trigger)
        if not transition.keeps_cause:
            node = replace(node, cause=trigger, detail=detail)
        if transition.target is None:
            self._drop(node)
        elif source in IN_SERVICE and transition.target in IN_SERVICE:
            node = self._save(replace(node, phase=transition.target))
        else:
            self._missing.discard(node.key)
            node = self._save(replace(node, phase=transition.target, since=self._books.now(), overdue=False))
        telling.announce(self._books, node, transition.event, sentence_for(node))
        telling.log_move(self._books, node, transition.event, trigger, purpose)
        return node

    # Changes within a phase.

    def change_plan(self, node: NodeRecord, then: Leaving) -> None:
        """Record whether a node that is stopping or stopped is to start again."""
        self._save(replace(self._records[node.key], leaving=then))

    def stop_keeping(self, node: NodeRecord) -> None:
        """Let the planner release a node that a user had added."""
        self._save(replace(self._records[node.key], kept=False, keep_until=None))

    def _keep_warm(self, machine: str, ended: Action) -> None:
        node = self.on(machine)
        if node is None or node.phase != "ready" or standing.is_head(self._books.config, node):
            return
        until = self._books.clock.before_step() + (ended.spec.keep_warm or 0)
        if node.warm_until is None or until > node.warm_until:
            self._save(replace(node, warm_until=until, warm_for=ended.parent or ended.id))

    def let_cool(self, node: NodeRecord) -> None:
        self._save(replace(self._records[node.key], warm_until=None, warm_for=None))

    def shift_times(self, seconds: float) -> None:
        """Keep the time that is left to each added or warm node, now that the wall clock has been set."""
        for node in list(self):
            keep_until = node.keep_until and node.keep_until + seconds
            warm_until = node.warm_until and node.warm_until + seconds
            if keep_until or warm_until:
                self._save(replace(node, keep_until=keep_until, warm_until=warm_until))

    def mark_overdue(self, node: NodeRecord) -> None:
        """Tell people that the cloud has not stopped or ended its machine. The order to do so stands."""
        node = self._records[node.key]
        # The planner must not go on counting on a restart.
        leaving = "stop" if node.leaving == "restart" else node.leaving
        node = self._save(replace(node, overdue=True, leaving=leaving))
        telling.tell(self._books, node, "overdue", OVERDUE)

    def _close(self, machine: str) -> None:
        """Give a node that has turned out to be faulty nothing more."""
        if node := self.on(machine):
            self.refresh(node)
            telling.tell(self._books, node, "closed", self.why_closed(node))

    def set_claim(self, node: NodeRecord, claim: str) -> None:
        self._save(replace(self._records[node.key], claim=claim))

    def renew_claim(self, node: NodeRecord) -> None:
        self.set_claim(node, self._claim_name())

    def mark_missing(self, node: NodeRecord) -> None:
        """Note that Ray no longer sees its machine."""
        node = self._records[node.key]
        self._missing.add(node.key)
        self._save(node)
        telling.announce(self._books, node, "unreachable", sentence_for(node))

    def rejoin(self, node: NodeRecord, ip: str) -> None:
        """Claim its machine anew, as that has come back to Ray or has a new identity there."""
        self._missing.discard(node.key)
        self.contact(node).changed_at = self._books.clock.steady()
        self._save(replace(self._records[node.key], claim=self._claim_name(), ip=ip))

    def refresh(self, node: NodeRecord) -> None:
        """Show the node to the planner again, after a change in its contact."""
        self._picture.update(self._records[node.key], node.key in self._missing)

    def lose_actions(self, node: NodeRecord) -> None:
        reason = Reason("node_lost", f"node {node.machine} was lost: {sentence_for(node)}")
        for action in list(self.contact(node).actions.values()):
            self._lifecycle.lose(action, reason)

    def abandon(self, node: NodeRecord, actions: Sequence[Action], reason: Reason) -> None:
        """Give up attempts on a machine that cannot be ended. It is closed until they are gone."""
        for action in actions:
            self.contact(node).strays.add(action.key)
            self._lifecycle.lose(action, reason)
        self.refresh(node)

    # Storing.

    def _save(self, node: NodeRecord) -> NodeRecord:
        self._shelf.put(node.key, node.dump())
        if timekeeping.is_timed(node):
            timekeeping.note_time(self._books.store, self._books.clock)
        self._remember(node)
        return node

    def _remember(self, node: NodeRecord) -> None:
        self._records[node.key] = node
        if node.machine:
            self._by_machine[node.machine] = node
        self.refresh(node)

    def _drop(self, node: NodeRecord) -> None:
        if node.machine:
            self.lose_actions(node)
            self._books.contacts.pop(node.machine, None)
            self._by_machine.pop(node.machine, None)
        self._picture.remove(node)
        self._missing.discard(node.key)
        del self._records[node.key]
        self._shelf.delete(node.key)
