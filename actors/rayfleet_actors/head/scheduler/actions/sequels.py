"""Chooses what follows an attempt that has ended: the action's end, or another attempt and when.

Each way of trying again has a bound, except `keep_running` after an end of the action's own.
"""

from typing import NamedTuple

from rayfleet.planning.placement import sizing
from rayfleet.specs.units import format_mib
from rayfleet_actors.head.scheduler.actions.losses import Losses
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import LONGEST_PAUSE, Queue
from rayfleet_actors.head.scheduler.actions.reasons import LOSSES, Reason
from rayfleet_actors.head.scheduler.actions.transitions import Trigger
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action, Attempt

_STEADY_SECONDS = 60  # an attempt that lasted this long is followed by the next without a pause
# Long enough for a bad node to show its faults on other actions too, and short enough to delay nobody.
_PAUSE_AFTER_FAULT = 1


class Sequel(NamedTuple):
    trigger: Trigger
    reason: Reason


def _peak_to_learn(attempt: Attempt) -> int | None:
    peak_mib = attempt.peak.get("card_memory_mib")
    if peak_mib and attempt.gpu_limit in ("driver", "preload"):
        held_mib = max(slice["memory_mib"] for slice in attempt.slices)
        return sizing.peak_within(held_mib, peak_mib)
    return peak_mib


class Sequels:
    def __init__(self, books: Books, actions: Actions, queue: Queue, losses: Losses) -> None:
        self._books = books
        self._actions = actions
        self._queue = queue
        self._losses = losses

    def choose(self, action: Action, attempt: Attempt, reason: Reason) -> Sequel:
        """Choose the action's next state, now that its attempt is closed."""
        sequel = self._usual(action, attempt, reason)
        if action.worker and sequel.trigger == "requeued":  # its cluster asks for another, if it needs one
            is_blameless = attempt.intent is not None and sequel.reason.code != "node_fault"
            return Sequel("attempt_stopped" if is_blameless else "attempt_failed", sequel.reason)
        return sequel

    def _usual(self, action: Action, attempt: Attempt, reason: Reason) -> Sequel:
        intent = attempt.intent
        if intent == "stop":
            return Sequel("attempt_stopped", reason)
        if intent == "fail" or action.lease:
            return Sequel("attempt_failed", reason)
        if intent:
            self._losses.forgive_if_getting_on(action, attempt)
            return Sequel("requeued", reason)
        if reason.code == "node_fault":
            return self._after_fault(action, attempt, reason)
        # A stop comes here only if its aim is not on record, as after the loss of the head that ordered it.
        if reason.code in LOSSES or reason.code == "stop_requested":
            return self._after_loss(action, attempt, reason)
        self._losses.note_own_end(action, attempt)
        return self._after_own_end(action, attempt, reason)

    def would_try_again(self, action: Action, attempt: Attempt, reason: Reason) -> bool:
        """Foretell, with no change, whether another attempt follows a failure of this one's own."""
        has_retries = action.spec.keep_running or self._has_retries(action)
        return has_retries or self._larger_size(action, attempt, reason) is not None

    def _has_retries(self, action: Action) -> bool:
        """Ranks share their retries, as it is chance which of them is the first to fail."""
        return sum(rank.retries_used for rank in self._actions.ranks(action)) < action.spec.retries

    def _after_fault(self, action: Action, attempt: Attempt, reason: Reason) -> Sequel:
        """Requeue an action that its node could not run. That uses none of its retries."""
        if last_straw := self._losses.note_fault(action, attempt, reason):
            return Sequel("attempt_failed", last_straw)
        if action.spec.on_node_loss == "fail" and attempt.started_at is not None:
            return Sequel("attempt_failed", reason)
        self._actions.pause(action, action.quick_ends, until=self._books.now() + _PAUSE_AFTER_FAULT)
        return Sequel("requeued", reason)

    def _after_loss(self, action: Action, attempt: Attempt, reason: Reason) -> Sequel:
        """Requeue an action whose node or card has failed it. That uses none of its retries."""
        if action.spec.on_node_loss == "fail":
            return Sequel("attempt_failed", reason)
        if self._losses.saved_while_running(action, attempt):  # however short its attempts are
            self._actions.pause(action, quick_ends=0, until=0.0)
        else:
            self._pause_if_quick(action, attempt)
        if reason.code in LOSSES and (last_straw := self._losses.note_loss(action, attempt, reason)):
            return Sequel("attempt_failed", last_straw)
        return Sequel("requeued", reason)

    def _after_own_end(self, action: Action, attempt: Attempt, reason: Reason) -> Sequel:
        """Choose what follows an attempt that ended by itself, or for a fault of its own."""
        spec = action.spec
        if larger := self._larger_size(action, attempt, reason):
            for rank in self._actions.ranks(action):  # or each would find that out in an attempt of its own
                self._actions.grow(rank, larger)
            sentence = f"{reason.sentence}; retrying with {format_mib(larger)}"
            return Sequel("requeued", Reason(reason.code, sentence))
        if spec.keep_running and reason.code not in ("launch_failed", "outputs_not_saved", "timeout"):
            self._pause_if_quick(action, attempt)
            return Sequel("requeued", reason)
        if reason.code == "completed":
            peak_mib = _peak_to_learn(attempt)
            if spec.sizing_profile and peak_mib:
                self._queue.learn_peak(spec.sizing_profile, peak_mib)
            return Sequel("completed", reason)
        if self._has_retries(action):
            self._actions.use_retry(action)
            self._pause_if_quick(action, attempt)
            return Sequel("requeued", reason)
        return Sequel("attempt_failed", reason)

    def _larger_size(self, action: Action, attempt: Attempt, reason: Reason) -> int | None:
        """Give the next size for an `auto` action that has outgrown its slice, if any card has more."""
        outgrown = reason.code in ("overrun", "gpu_out_of_memory")
        if not outgrown or action.spec.gpu_memory != "auto" or not attempt.slices:
            return None
        held_mib = min(slice["memory_mib"] for slice in attempt.slices)
        largest = self._queue.largest_slice(action.spec)
        if attempt.wanted_mib:
            return sizing.size_after_refusal(held_mib, attempt.wanted_mib, bool(action.grown_mib), largest)
        return sizing.larger_size(held_mib, attempt.peak.get("card_memory_mib"), largest)

    def _pause_if_quick(self, action: Action, attempt: Attempt) -> None:
        """Retry at once the first time. The pause then doubles while attempts keep ending quickly."""
        now = self._books.now()
        ended_quickly = now - attempt.placed_at < _STEADY_SECONDS
        quick_ends = action.quick_ends + 1 if ended_quickly else 0
        not_before = 0.0
        if quick_ends > 1:
            not_before = now + min(2 ** min(quick_ends - 2, 10), LONGEST_PAUSE)
        self._actions.pause(action, quick_ends, not_before)
