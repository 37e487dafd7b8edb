"""Restarts an action with its group, and on request what was stopped because of it."""

from collections import defaultdict

from rayfleet_actors.head.scheduler.actions.inputs import Inputs
from rayfleet_actors.head.scheduler.actions.intake import Intake, Restart
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.records import Action


class Restarts:
    def __init__(
        self,
        history: History,
        actions: Actions,
        inputs: Inputs,
        queue: Queue,
        lifecycle: Lifecycle,
        intake: Intake,
    ) -> None:
        self._history = history
        self._actions = actions
        self._inputs = inputs
        self._queue = queue
        self._lifecycle = lifecycle
        self._intake = intake

    def carry_out(self, restart: Restart) -> None:
        action = restart.action
        self._queue.withdraw(action)
        for id, data in restart.data.items():
            self._inputs.store(id, data)
        self._actions.replace_spec(action, restart.spec_json, restart.same_container, restart.changed)
        self._lifecycle.restart(action)

    def downstream_of(self, root: Action, user: str | None) -> list[Restart]:
        """Check the restarts of those that can start again once `root` does, each after its dependencies.

        One member stands for its group. An action that also depends on another that has ended badly is left
        out, as it would only be stopped again. So is, if a `user` is given, an action of any other.
        """
        dependents: dict[str, list[str]] = defaultdict(list)
        for dependent, dependency in self._history.stopped_by_others():
            dependents[dependency].append(dependent)
        order = [member.id for member in self._actions.members(root)]
        revived = set(order)
        restarts = []
        for id in order:  # it grows meanwhile
            for action in filter(None, map(self._actions.find, dependents[id])):
                if action.id in revived or user not in (None, action.user):
                    continue
                members = self._actions.members(action)
                if all(self._can_go_on(member, revived) for member in members):
                    restarts.append(self._intake.restart(action, changes={}, same_container=False))
                    order += (member.id for member in members)
                    revived.update(member.id for member in members)
        return restarts

    def _can_go_on(self, action: Action, revived: set[str]) -> bool:
        others = (self._actions.find(id) for id in action.after if id not in revived)
        return not any(other and other.state in ("failed", "stopped") for other in others)
