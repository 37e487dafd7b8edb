"""Holds back the failure of a group's member until it is known whether a peer was lost first.

When a member dies with its node, the others fail within seconds, long before the loss is known. A held
attempt stays placed, and its agent keeps the ending, so a scheduler that restarts hears of it again.

The success of rank 0 of an action with `nodes` is held too, until the other ranks have succeeded. So its
state is the whole group's, for all who wait for it or depend on it.
"""

from typing import NamedTuple

from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.reasons import Reason, reason_of
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import AttemptStatus

_NOTICING_SECONDS = 3  # in which an agent notices that it has lost a supervisor or a card


class _Held(NamedTuple):
    action: Action
    status: AttemptStatus
    since: float  # in steady time
    has_succeeded: bool


class HeldEndings:
    def __init__(self, books: Books, actions: Actions) -> None:
        self._books = books
        self._actions = actions
        self._held: dict[str, _Held] = {}  # by action, in order of arrival

    def hold(self, action: Action, status: AttemptStatus) -> bool:
        """Hold an ending that its peers may yet put in another light, and say whether it is held."""
        if action.id in self._held:
            return True
        if action.group_id is None or action.attempt is None or action.attempt.intent:
            return False
        reason = reason_of(status)
        speaks_for_all = reason.code == "completed" and action.rank == 0 and not action.spec.keep_running
        is_too_early = speaks_for_all and not self._have_the_others_succeeded(action)
        may_be_excused = reason.code in ("command_failed", "unhealthy") and self._has_placed_peers(action)
        if not (is_too_early or may_be_excused):
            return False
        self._held[action.id] = _Held(action, status, self._books.clock.steady(), speaks_for_all)
        self._actions.show_activity(action, f"{reason.sentence}; waiting to hear from the rest of its group")
        return True

    def _has_placed_peers(self, action: Action) -> bool:
        return any(member.placed and member is not action for member in self._actions.members(action))

    def _have_the_others_succeeded(self, action: Action) -> bool:
        if "taking_over" in self._books.pauses:  # it may have yet to hear of some
            return False
        return all(one.state == "succeeded" for one in self._actions.members(action) if one is not action)

    def release(self, action: Action) -> AttemptStatus | None:
        """Give up an action's held ending, if it has one, and let its agent forget that."""
        held = self._held.pop(action.id, None)
        if held is None:
            return None
        assert action.attempt is not None
        self._books.orders(action.attempt.node).forget.append(action.key)
        return held.status

    def due(self) -> list[tuple[Action, Reason | None]]:
        """List the endings that can now be judged, each with the loss that excuses it, if any.

        Of a group's failures that is only the first.
        """
        due: list[tuple[Action, Reason | None]] = []
        firsts: dict[str | None, _Held] = {}
        for held in self._held.values():
            if not held.has_succeeded:
                firsts.setdefault(held.action.group_id, held)
            elif self._have_the_others_succeeded(held.action):
                due.append((held.action, None))
        patience = self._books.config.settings.lost_node_timeout
        for held in firsts.values():
            silent = self._silent_node(held)
            if silent is None:
                due.append((held.action, None))
            elif self._books.clock.steady() - held.since > patience:
                due.append(
                    (held.action, Reason("node_lost", f"node {silent}, of its group, stopped answering"))
                )
        return due

    def _silent_node(self, held: _Held) -> str | None:
        """Name a node of the group that has not reported since it would have known of a loss."""
        for member in self._actions.members(held.action):
            if (
                member.placed
                and self._books.contact(member.placed.node).heard_at < held.since + _NOTICING_SECONDS
            ):
                return member.placed.node
        return None
