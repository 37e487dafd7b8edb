"""Decides what follows when an action is interrupted or its attempt ends: an end, a retry or a requeue."""

from collections import deque
from collections.abc import Collection, Mapping

from rayfleet.planning.placement import sizing
from rayfleet.protocol.views import EndingCode
from rayfleet.specs.units import format_mib
from rayfleet_actors.head.scheduler.actions.inputs import Inputs, describe_no_outputs
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.reasons import (
    Reason,
    blame_dependency,
    blame_member,
    reason_of,
)
from rayfleet_actors.head.scheduler.actions.transitions import Trigger
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action, Attempt, Intent
from rayfleet_actors.protocol.messages import AttemptStatus

_STEADY_SECONDS = 60  # an attempt that lasted this long is followed by the next without a pause
_LONGEST_PAUSE = 60
# An interruption replaces an earlier one only if it is at least as strong.
_STRENGTH: Mapping[Intent | None, int] = {None: 0, "requeue": 1, "fail": 2, "stop": 3, "restart": 3}
# A stop counts among these only if its aim is not on record, as after the loss of the head that ordered it.
_LOSSES: Collection[EndingCode] = ("attempt_lost", "node_lost", "gpu_lost", "stop_requested")


class Lifecycle:
    def __init__(self, books: Books, actions: Actions, inputs: Inputs, queue: Queue) -> None:
        self._books = books
        self._actions = actions
        self._inputs = inputs
        self._queue = queue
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
        """End a live action, or its attempt. A placed one holds its resources until its agent confirms."""
        attempt = action.placed
        if attempt is None:
            if action.state == "pending" and intent in ("stop", "fail"):
                self._end(action, "cancelled" if intent == "stop" else "ruled_out", reason)
        elif _STRENGTH[intent] >= _STRENGTH[attempt.intent]:
            self._actions.interrupt(action, intent, reason.code, reason.sentence)
            if action.lease:
                self.finish(action, AttemptStatus(action.key, "ended", "stopped"))
            else:
                self._books.orders(attempt.node).stop.append(action.key)

    def stop_all(self, reason: Reason) -> None:
        """Stop every live action that is not being stopped for good already."""
        for action in list(self._actions.live.values()):
            if not (action.placed and action.placed.intent == "stop"):
                self.interrupt(action, "stop", reason)

    def give_up_outputs(self, action: Action) -> None:
        """Let a placed action end even if its outputs cannot be saved."""
        if action.placed:
            self._actions.give_up_outputs(action)
            self._books.orders(action.placed.node).discard.append(action.key)

    def restart(self, action: Action) -> None:
        """Start it and its group afresh, whatever state each is in."""
        reason = Reason("restart_requested", "restarted on request")
        for member in self._actions.members(action):
            self._actions.forget_failures(member)
            if member.placed:
                self.interrupt(member, "restart", reason)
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
        self._actions.count_loss(action)
        self._finish(action, reason, exit_code=None)

    def finish(self, action: Action, status: AttemptStatus) -> None:
        """End an attempt as its agent has reported."""
        if status.outputs_lost:
            self._actions.count_loss(action)
        self._finish(action, reason_of(status), status.exit_code)

    def _finish(self, action: Action, reason: Reason, exit_code: int | None) -> None:
        attempt = action.placed
        assert attempt is not None
        intent = attempt.intent
        if reason.code == "completed" and _success_stands(action, intent):
            intent = None
        if intent:
            reason = Reason(attempt.reason_code or "unknown", attempt.reason or "")
        self._actions.close_attempt(action, intent, reason.code, reason.sentence, exit_code)
        self._after_attempt(action, attempt, reason)

    def _after_attempt(self, action: Action, attempt: Attempt, reason: Reason) -> None:
        """Choose the action's next state, now that its attempt is closed."""
        intent = attempt.intent
        if intent == "stop":
            self._end(action, "attempt_stopped", reason)
        elif intent == "fail" or action.lease:
            self._end(action, "attempt_failed", reason)
        elif intent:
            self._retry(action, reason)
        elif reason.code in _LOSSES:
            self._after_loss(action, attempt, reason)
        else:
            self._after_own_end(action, attempt, reason)

    def _after_loss(self, action: Action, attempt: Attempt, reason: Reason) -> None:
        """Requeue an action whose node or card has failed it. That uses none of its retries."""
        if action.spec.on_node_loss == "fail":
            self._end(action, "attempt_failed", reason)
        elif self._saved_while_running(action, attempt):  # it is getting on, however short its attempts are
            self._actions.pause(action, quick_ends=0, until=0.0)
            self._retry(action, reason)
        else:
            self._retry_after_pause(action, attempt, reason)

    def _saved_while_running(self, action: Action, attempt: Attempt) -> bool:
        saved = self._books.references.snapshot(action.id)
        return saved is not None and saved.attempt == attempt.number and not saved.final

    def _after_own_end(self, action: Action, attempt: Attempt, reason: Reason) -> None:
        """Choose what follows an attempt that ended by itself, or for a fault of its own."""
        spec = action.spec
        if larger := self._larger_size(action, attempt, reason):
            self._actions.grow(action, larger)
            self._retry(action, Reason(reason.code, f"{reason.sentence}; retrying with {format_mib(larger)}"))
        elif spec.keep_running and reason.code not in ("launch_failed", "outputs_not_saved", "timeout"):
            self._retry_after_pause(action, attempt, reason)
        elif reason.code == "completed":
            peak_mib = attempt.peak.get("card_memory_mib")
            if spec.sizing_profile and peak_mib:
                self._queue.learn_peak(spec.sizing_profile, peak_mib)
            self._end(action, "completed", reason)
        elif action.retries_used < spec.retries:
            self._actions.use_retry(action)
            self._retry_after_pause(action, attempt, reason)
        else:
            self._end(action, "attempt_failed", reason)

    def _larger_size(self, action: Action, attempt: Attempt, reason: Reason) -> int | None:
        """Give the next size for an `auto` action that has outgrown its slice, if any card has more."""
        outgrown = reason.code in ("overrun", "gpu_out_of_memory")
        if not outgrown or action.spec.gpu_memory != "auto" or not attempt.slices:
            return None
        held_mib = min(slice["memory_mib"] for slice in attempt.slices)
        largest = self._queue.largest_slice(action.spec)
        return sizing.larger_size(held_mib, attempt.peak.get("card_memory_mib"), largest)

    def _retry_after_pause(self, action: Action, attempt: Attempt, reason: Reason) -> None:
        """Retry at once the first time. The pause then doubles while attempts keep ending quickly."""
        now = self._books.now()
        ended_quickly = now - attempt.placed_at < _STEADY_SECONDS
        quick_ends = action.quick_ends + 1 if ended_quickly else 0
        not_before = action.not_before
        if quick_ends > 1:
            not_before = now + min(2 ** min(quick_ends - 2, 10), _LONGEST_PAUSE)
        self._actions.pause(action, quick_ends, not_before)
        self._retry(action, reason)

    def _retry(self, action: Action, reason: Reason) -> None:
        self._queue_again(action, "requeued", reason)
        self.regroup(action)

    def regroup(self, action: Action) -> None:
        """Have the rest of a pending action's group start again with it."""
        together = Reason("group_restarted", f"{action.id}, of its group, starts again")
        for member in self._actions.members(action):
            if member.state == "succeeded":
                self._queue_again(member, "revived", together)
            elif member.placed and member.placed.intent is None:
                self.interrupt(member, "requeue", together)

    def _queue_again(self, action: Action, trigger: Trigger, reason: Reason) -> None:
        had_succeeded = action.state == "succeeded"
        self._actions.queue_again(action, trigger, reason.code, reason.sentence)
        self.admit(action)
        if had_succeeded:
            self.hold_back_dependents(action)

    def hold_back_dependents(self, action: Action) -> None:
        """Make those that its success had let through wait for it again."""
        for other in list(self._actions.live.values()):
            if action.id in other.after and other.state == "pending":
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
                self._stop_group(ended)

    def _fail_readers_of_nothing(self, source: Action) -> None:
        """Fail at once, before a node is rented for them, those whose input has turned out not to exist."""
        for reader in self._inputs.left_without(source, self._queue.dependents_of(source)):
            self.interrupt(reader, "fail", Reason("input_gone", describe_no_outputs(source.id)))

    def _stop_group(self, ended: Action) -> None:
        for member in self._actions.members(ended):
            already_stopping = member.placed and member.placed.intent == "stop"
            if not already_stopping:
                self.interrupt(member, "stop", blame_member(ended))


def _success_stands(action: Action, intent: Intent | None) -> bool:
    """Whether an exit with code 0 counts, although the scheduler meant to interrupt the attempt."""
    return not (intent == "restart" or action.group_id or action.spec.keep_running)
