"""Restarts an action with its group, and on request what was stopped because of it."""

from collections import defaultdict

from rayfleet_actors.head.scheduler.actions.dependencies import Revival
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
        for member in self._actions.members(action):
            if spec_json := restart.specs.get(member.id):
                self._actions.replace_spec(member, spec_json, restart.same_container, restart.changed)
        self._lifecycle.restart(action)

    def downstream_of(self, root: Action, user: str | None) -> list[Restart]:
        """Check the restarts of those that can start again once `root` does, each after its dependencies.

        One member stands for its group. An action that also depends on another that has ended badly is left
        out, as it would only be stopped again. So is, if a `user` is given, an action of any other.
        """
        dependents: dict[str, list[str]] = defaultdict(list)
        for dependent, dependency in self._history.stopped_by_others():
            dependents[dependency].append(dependent)
        revival = Revival(self._history, self._actions)
        cleared = [word for member in self._actions.members(root) for word in revival.add(member.id)]
        restarts = []
        for word in cleared:  # it grows meanwhile
            for action in filter(None, map(self._actions.find, dependents[word])):
                if action.id in revival or user not in (None, action.user):
                    continue
                members = self._actions.members(action)
                if all(map(revival.lets_go_on, members)):
                    restarts.append(self._intake.restart(action, changes={}, same_container=False))
                    cleared += [each for member in members for each in revival.add(member.id)]
        return restarts
