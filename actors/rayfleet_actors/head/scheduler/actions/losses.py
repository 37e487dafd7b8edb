"""Counts the losses and node faults that an action has had in a row, and says when they are too many.

None of them uses a retry, but an action may itself be what kills or spoils each node that it gets.
"""

from collections.abc import Callable
from dataclasses import replace

from rayfleet.specs.units import counted
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import LONGEST_STANDING_BACK
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.health import MOST_FAULTS, Role, Victim, roles_of
from rayfleet_actors.head.store.records import NO_SETBACKS, Action, Attempt, Setbacks

_PROGRESS_SECONDS = 3600  # an attempt that lasts this long is getting on, whether or not it saves
_FORGOTTEN_AFTER = 86400
_LENIENCY = 10  # times `max_losses`, for an action that gets on or that cannot be told from its neighbours
_MOST_FAULTS_OF_ACTION = 5 * MOST_FAULTS  # so it takes five bad nodes
_ONE_ACCIDENT_SECONDS = 600  # the attempts of one node may be reported apart, as each saves its outputs


class Losses:
    def __init__(self, books: Books, actions: Actions) -> None:
        self._books = books
        self._actions = actions
        self.on_node_closed: Callable[[str], None] = lambda machine: None

    def note_own_end(self, action: Action, attempt: Attempt) -> None:
        self._actions.note_setbacks(action, NO_SETBACKS)
        if attempt.started_at is not None:
            self._books.contact(attempt.node).health.note_work()

    def forgive_if_getting_on(self, action: Action, attempt: Attempt) -> None:
        self._actions.note_setbacks(action, self._unforgiven(action, attempt))

    def note_fault(self, action: Action, attempt: Attempt, reason: Reason) -> Reason | None:
        """Count a fault against the node. Gives the reason to fail the action, if no node can run it."""
        health = self._books.contact(attempt.node).health
        setbacks = self._unforgiven(action, attempt)
        if not health.is_bad:  # a node that is known to be bad says nothing about the action
            setbacks = replace(setbacks, faults=setbacks.faults + 1)
        self._actions.note_setbacks(action, setbacks)
        is_a_node = attempt.node not in self._books.config.pools
        if is_a_node and health.note_fault(reason.sentence, self._books.clock.steady()):
            self.on_node_closed(attempt.node)
        if setbacks.faults < _MOST_FAULTS_OF_ACTION:
            return None
        return Reason(
            "node_fault", f"no node could run it, {setbacks.faults} times in a row: {reason.sentence}"
        )

    def note_loss(self, action: Action, attempt: Attempt, reason: Reason) -> Reason | None:
        """Count a loss that had no notice. Gives the reason to fail the action, if that is one too many."""
        now = self._books.now()
        role = self._role_of(action, attempt)
        before = self._unforgiven(action, attempt)
        losses = self._victim(action, attempt).losses
        after = replace(before, losses=losses, all_losses=before.all_losses + 1, lost_at=now)
        self._actions.note_setbacks(action, after)
        most = self._books.config.settings.max_losses
        if role == "suspect" and after.losses >= most:
            return _too_many(after.losses, reason)
        if after.all_losses >= _LENIENCY * most:
            return _too_many(after.all_losses, reason)
        if role == "stands_back":
            # In twice the time that the last round took, the others get a node and lose it, if they do.
            pause = min(2 * (now - before.lost_at), LONGEST_STANDING_BACK)
            self._actions.pause(action, action.quick_ends, until=now + pause)
        return None

    def _role_of(self, action: Action, attempt: Attempt) -> Role:
        """Judge all the attempts of a node at the first of their losses, while they are still there."""
        if attempt.node in self._books.config.pools:
            return "suspect"  # its neighbours there are unknown
        contact = self._books.contact(attempt.node)
        now = self._books.clock.steady()
        if action.key not in contact.roles or now - contact.judged_at > _ONE_ACCIDENT_SECONDS:
            present = [(action, attempt), *contact.attempts()]
            contact.roles = roles_of([self._victim(*each) for each in present])
            contact.judged_at = now
        return contact.roles[action.key]

    def _victim(self, action: Action, attempt: Attempt) -> Victim:
        losses = 0 if self._is_getting_on(action, attempt) else action.setbacks.losses + 1
        return Victim(action.key, action.group_id or action.id, losses)

    def _unforgiven(self, action: Action, attempt: Attempt) -> Setbacks:
        """Give the setbacks that still count after what this attempt has achieved."""
        if action.setbacks == NO_SETBACKS or self._time_of(attempt) >= _FORGOTTEN_AFTER:
            return NO_SETBACKS
        if self._is_getting_on(action, attempt):
            return replace(action.setbacks, losses=0)
        return action.setbacks

    def _is_getting_on(self, action: Action, attempt: Attempt) -> bool:
        return self._time_of(attempt) >= _PROGRESS_SECONDS or self.saved_while_running(action, attempt)

    def _time_of(self, attempt: Attempt) -> float:
        return self._books.now() - attempt.placed_at

    def saved_while_running(self, action: Action, attempt: Attempt) -> bool:
        saved = self._books.references.snapshot(action.id)
        return saved is not None and saved.attempt == attempt.number and not saved.final


def _too_many(losses: int, last: Reason) -> Reason:
    return Reason(
        "too_many_losses",
        f"it was lost {counted(losses, 'time')} in a row without notice, so it may be what kills its nodes "
        f"(last: {last.sentence}). Mend it, or raise fleet.max_losses, and restart it",
    )
