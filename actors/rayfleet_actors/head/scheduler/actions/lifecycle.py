"""Interrupts actions and ends their attempts, and passes that on to their groups and dependents."""

from collections import deque
from collections.abc import Callable, Collection, Mapping

from rayfleet_actors.head.scheduler.actions.held_endings import HeldEndings
from rayfleet_actors.head.scheduler.actions.inputs import Inputs, describe_no_outputs
from rayfleet_actors.head.scheduler.actions.keeping import kept_by
from rayfleet_actors.head.scheduler.actions.losses import Losses
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.reasons import (
    Reason,
    blame_dependency,
    blame_member,
    blame_parent,
    is_node_to_blame,
    reason_of,
    restart_with,
)
from rayfleet_actors.head.scheduler.actions.sequels import Sequels
from rayfleet_actors.head.scheduler.actions.transitions import Trigger
from rayfleet_actors.head.scheduler.actions.verdicts import verdict_on
from rayfleet_actors.head.scheduler.actions.worker_failures import WorkerFailures, head_of
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action, Attempt, Intent
from rayfleet_actors.protocol.messages import AttemptStatus

# An interruption replaces an earlier one only if it is at least as strong.
_STRENGTH: Mapping[Intent | None, int] = {None: 0, "requeue": 1, "fail": 2, "stop": 3, "restart": 3}


class Lifecycle:
    def __init__(self, books: Books, actions: Actions, inputs: Inputs, queue: Queue) -> None:
        self._books = books
        self._actions = actions
        self._inputs = inputs
        self._queue = queue
        self.losses = Losses(books, actions)
        self._sequels = Sequels(books, actions, queue, self.losses)
        self._held = HeldEndings(books, actions)
        self._worker_failures = WorkerFailures(books, actions)
        self.on_keep_warm: Callable[[str, Action], None] = lambda machine, action: None
        self._ended: deque[Action] = deque()  # whose dependents and groups have yet to hear of it

    def admit(self, action: Action) -> None:
        """Queue a pending action, or end it if it can never start."""
        if defect := action.defect:
            self._end(action, "ruled_out", Reason("unreadable_record", defect))
        elif dependency := self._queue.admit(action):
            self._end(action, "cancelled", blame_dependency(dependency))

    def readmit(self, action: Action) -> None:
        self._queue.withdraw(action)
        self.admit(action)

    def give_up(self, action: Action) -> None:
        """Settle an action that loading has found to be defective, or to depend on one that ended badly."""
        reason = Reason("unreadable_record", action.defect or "")
        attempt = action.placed
        if action.state == "pending":
            self.admit(action)
        elif attempt is None:
            # Nothing says where it runs. Its agent will report it, and it is then stopped as a stray.
            self._end(action, "attempt_failed", reason)
        elif action.unreadable is not None or action.spec_defect:
            self.interrupt(action, "fail", reason)
        elif action.reason_code is None:
            self.vacate(action, reason)
        elif attempt.intent is None:
            # It was being interrupted, perhaps for good, and only the lost record could tell.
            self.interrupt(action, "fail", reason)

    def interrupt(self, action: Action, intent: Intent, reason: Reason) -> None:
        """End a live action, or its attempt. A placed one holds its resources until its agent confirms.

        Its group is interrupted with it, or a peer might fail for want of it while it is still saving.
        """
        attempt = action.placed
        is_news = attempt is not None and not attempt.kept and _STRENGTH[intent] > _STRENGTH[attempt.intent]
        self._interrupt_alone(action, intent, reason)
        if is_news and intent in ("stop", "fail"):
            self._stop_group(action, intent == "fail", reason.sentence)
        elif is_news:
            self._requeue_peers(action)

    def _interrupt_alone(self, action: Action, intent: Intent, reason: Reason) -> None:
        attempt = action.placed
        if attempt is None:
            if action.state == "pending" and intent in ("stop", "fail"):
                self._end(action, "cancelled" if intent == "stop" else "ruled_out", reason)
        elif _STRENGTH[intent] >= _STRENGTH[attempt.intent]:
            self._actions.interrupt(action, intent, reason.code, reason.sentence)
            if status := self._held.release(action):
                self._finish(action, status)
            else:
                self._books.orders(attempt.node).stop.append(action.key)

    def _requeue_peers(self, action: Action) -> None:
        for member in self._actions.members(action):
            is_undisturbed = member.placed is not None and member.placed.intent is None
            if member is not action and is_undisturbed and not member.lease:
                self._interrupt_alone(member, "requeue", restart_with(action))

    def excuse_peers(self, action: Action) -> None:
        """Requeue the group of an attempt that its node has failed, but that has yet to save its outputs."""
        if action.placed and action.placed.intent is None:
            self._requeue_peers(action)

    def give_up_launch(self, action: Action, reason: Reason) -> None:
        """Take back an attempt that its node does not start."""
        if action.placed:
            last_straw = self.losses.note_fault(action, action.placed, reason)
            self.interrupt(action, "fail" if last_straw else "requeue", last_straw or reason)

    def stop_all(self, reason: Reason) -> None:
        """Stop every live action that is not being stopped for good already."""
        for action in list(self._actions.live.values()):
            self.dismiss(action, reason)

    def dismiss(self, action: Action, reason: Reason) -> None:
        """Stop this action alone. If it is being stopped for good already, that reason stands."""
        if not (action.placed and action.placed.intent == "stop"):
            self._interrupt_alone(action, "stop", reason)

    def give_up_outputs(self, action: Action) -> None:
        """Let a placed action end even if its outputs cannot be saved. Rank 0 stands for all ranks."""
        for rank in [action] if action.rank else self._actions.ranks(action):
            if rank.placed:
                self._actions.give_up_outputs(rank)
                self._books.orders(rank.placed.node).discard.append(rank.key)

    def restart(self, action: Action) -> None:
        """Start it and its group afresh, whatever state each is in."""
        reason = Reason("restart_requested", "restarted on request")
        for member in self._actions.members(action):
            self._actions.forget_failures(member)
            if member.placed:
                self._interrupt_alone(member, "restart", reason)
            elif member.state == "pending":
                self.readmit(member)
            else:
                self._queue_again(member, "revived", reason)

    def vacate(self, action: Action, reason: Reason) -> None:
        """Interrupt an attempt that cannot go on through no fault of its own, as on a reclaimed node."""
        self.interrupt(action, "fail" if action.spec.on_node_loss == "fail" else "requeue", reason)

    def give_up_on_vanished_nodes(self, known: Collection[str | None]) -> None:
        """Settle the actions that are placed on, or ask for, a node or pool that is not among `known`."""
        contacts = self._books.contacts
        for node in sorted(contacts.keys() - known):
            for action in list(contacts[node].actions.values()):
                self.lose(action, Reason("node_lost", f"{node} is no longer part of the cluster"))
            del contacts[node]
        stranded = [(id, node) for id, node in self._queue.pinned.items() if node not in known]
        for id, node in stranded:
            reason = Reason("node_gone", f"node {node}, which it asks for, is gone")
            self.interrupt(self._actions.live[id], "fail", reason)

    def lose(self, action: Action, reason: Reason) -> None:
        """End an attempt of which its agent will never tell."""
        if action.placed is None:  # its ending was held, and has gone with a peer's loss
            return
        status = self._held.release(action)
        if status is None:
            self._actions.count_loss(action)
        self._close(action, reason, status.exit_code if status else None)

    def finish(self, action: Action, status: AttemptStatus) -> None:
        """End an attempt as its agent has reported, unless the loss of a peer may yet explain its failure."""
        if not self._held.hold(action, status):
            self._finish(action, status)

    def keep(self, action: Action, status: AttemptStatus) -> None:
        """Let a failed attempt stay open, unless another attempt is waiting to follow it."""
        attempt = action.placed
        if attempt is None or attempt.kept or attempt.intent:
            return
        if self._sequels.would_try_again(action, attempt, reason_of(status)):
            self._books.orders(attempt.node).stop.append(action.key)  # its agent then tells of the failure
        else:
            self._actions.keep(action, kept_by(status))
            self._dismiss_workers(action, attempt, reason_of(status))

    def judge_held_endings(self) -> None:
        self.settle()  # a peer that has just ended for good explains a held failure
        for action, loss in self._held.due():
            if loss:
                self.lose(action, loss)
            elif status := self._held.release(action):
                self._finish(action, status)

    def _finish(self, action: Action, status: AttemptStatus) -> None:
        if status.outputs_lost:
            self._actions.count_loss(action)
        self._close(action, reason_of(status), status.exit_code)

    def _close(self, action: Action, reason: Reason, exit_code: int | None) -> None:
        attempt = action.placed
        assert attempt is not None
        intent, reason, exit_code = verdict_on(self._actions, action, reason, exit_code)
        self._actions.close_attempt(action, intent, reason.code, reason.sentence, exit_code)
        self._dismiss_workers(action, attempt, reason)
        trigger, reason = self._sequels.choose(action, attempt, reason)
        if trigger == "requeued":
            self._queue_again(action, trigger, reason)
            self.regroup(action)
        else:
            self._end(action, trigger, reason)
            if action.spec.keep_warm and not is_node_to_blame(reason):
                self.on_keep_warm(attempt.node, action)

    def _dismiss_workers(self, action: Action, attempt: Attempt, reason: Reason) -> None:
        if attempt.crew:
            for worker in self._actions.workers(action.id):
                self.dismiss(worker, blame_parent(action, reason))

    def regroup(self, action: Action) -> None:
        """Have the rest of a pending action's group start again with it."""
        for member in self._actions.members(action):
            if member.state == "succeeded":
                self._queue_again(member, "revived", restart_with(action))
            elif member.placed and member.placed.intent is None:
                self._interrupt_alone(member, "requeue", restart_with(action))

    def _queue_again(self, action: Action, trigger: Trigger, reason: Reason) -> None:
        had_succeeded = action.state == "succeeded"
        self._actions.queue_again(action, trigger, reason.code, reason.sentence)
        self.admit(action)
        if had_succeeded:
            self.hold_back_dependents(action)

    def hold_back_dependents(self, action: Action) -> None:
        """Make those that its success had let through wait for it again."""
        for other in self._queue.let_through_by(action):
            self.readmit(other)

    def _end(self, action: Action, trigger: Trigger, reason: Reason) -> None:
        if action.state == "pending":
            self._queue.withdraw(action)
        self._actions.end(action, trigger, reason.code, reason.sentence)
        self._ended.append(action)

    def settle(self) -> None:
        """Pass each ending on to dependents and groups. It loops, since a pipeline may be very long."""
        while self._ended:
            ended = self._ended.popleft()
            if ended.id in self._actions.live:  # its group has revived it
                continue
            if ended.state == "succeeded":
                self._fail_readers_of_nothing(ended)
            for dependent in self._queue.after_end(ended):
                self.interrupt(dependent, "stop", blame_dependency(ended))
            if ended.state != "succeeded" and ended.group_id:
                self.end_group_of(ended)
            if ended.worker:
                self._count_worker(ended)

    def _count_worker(self, ended: Action) -> None:
        parent = head_of(self._actions, ended)
        if parent is None or (parent.placed and parent.placed.intent):
            return
        if last_straw := self._worker_failures.note_end(parent, ended):
            self.interrupt(parent, "fail", last_straw)

    def _fail_readers_of_nothing(self, source: Action) -> None:
        """Fail at once, before a node is rented for them, those whose input has turned out not to exist."""
        for reader in self._inputs.left_without(source, self._queue.dependents_of(source)):
            self.interrupt(reader, "fail", Reason("input_gone", describe_no_outputs(source.id)))

    def end_group_of(self, ended: Action) -> None:
        self._stop_group(ended, ended.state == "failed", ended.reason or "")

    def _stop_group(self, culprit: Action, has_failed: bool, cause: str) -> None:
        """End the rest of its group. Rank 0 of an action with `nodes` speaks for all, so it fails with it."""
        reason = blame_member(culprit, has_failed, cause)
        for member in self._actions.members(culprit):
            earlier = member.placed.intent if member.placed else None
            if member is not culprit and earlier not in ("stop", "fail"):
                fails_too = has_failed and member.rank == 0 and earlier != "restart"
                self._interrupt_alone(member, "fail" if fails_too else "stop", reason)
