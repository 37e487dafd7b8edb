"""Finds what was stopped because of an action, for `restart --downstream`."""

from collections import defaultdict

from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.records import Action


def stopped_because_of(root: Action, actions: Actions, history: History, user: str | None) -> list[Action]:
    """List those that can start again once `root` does, each after all that it depends on.

    One member stands for its group. An action that also depends on another that has ended badly is left
    out, as it would only be stopped again. So is, if a `user` is given, an action of any other.
    """
    dependents: dict[str, list[str]] = defaultdict(list)
    for dependent, dependency in history.stopped_by_others():
        dependents[dependency].append(dependent)
    order = [member.id for member in actions.members(root)]
    revived = set(order)
    found = []
    for id in order:  # it grows meanwhile
        for action in filter(None, map(actions.find, dependents[id])):
            if action.id in revived or user not in (None, action.user):
                continue
            members = actions.members(action)
            if all(_can_go_on(member, revived, actions) for member in members):
                found.append(action)
                order += (member.id for member in members)
                revived.update(member.id for member in members)
    return found


def _can_go_on(action: Action, revived: set[str], actions: Actions) -> bool:
    others = (actions.find(id) for id in action.after if id not in revived)
    return not any(other and other.state in ("failed", "stopped") for other in others)
