"""Removes ended actions before their time: on request, or for room. Synchronous, as the inventory is."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from rayfleet.errors import Conflict, NotFound
from rayfleet_actors.head.artifacts.eviction import FRESH
from rayfleet_actors.head.artifacts.inventory import Inventory
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.store import families, removal
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.removal import Standing

Cause = Literal["requested", "retention_size"]

logger = logging.getLogger(__name__)


class Scheduling(Protocol):
    """What the library needs of the scheduler."""

    logs: Logs

    @property
    def is_taking_over(self) -> bool: ...

    def atomically(self) -> AbstractContextManager[None]: ...

    def announce(self, type: str, subject: str, data: Mapping[str, Any]) -> None: ...


class Removal:
    def __init__(self, inventory: Inventory, scheduler: Scheduling) -> None:
        self._inventory = inventory
        self._store = inventory.store
        self._history = History(inventory.store)
        self._scheduler = scheduler

    def remove(self, ids: Sequence[str], user: str | None) -> list[str]:
        """Remove all these actions, or none, and give their ids. Collection then frees their bytes."""
        return self._remove([self._removable(id) for id in dict.fromkeys(ids)], "requested", user)

    def evict(self, ids: Sequence[str]) -> list[str]:
        """Remove an action or a group that was chosen to make room, if it is still as old."""
        actions = [self._removable(id) for id in ids]
        if any((action.ended_at or 0) > self._inventory.now() - FRESH for action in actions):
            return []
        removed = self._remove(actions, "retention_size", None)
        logger.warning("Removed %s with logs and data, to stay within retention.size", ", ".join(removed))
        return removed

    def _remove(self, actions: Sequence[Standing], cause: Cause, user: str | None) -> list[str]:
        asked_for = [action.id for action in actions]
        actions = self._with_parts(actions)
        self._check_groups(actions)
        with self._scheduler.atomically():
            for action in actions:
                self._scheduler.announce("action.removed", action.id, {"cause": cause, "user": user})
                if cause == "requested":
                    self._release_trees(action)
                removal.drop_early(self._store, action.id)
        for action in actions:
            self._scheduler.logs.drop(action.id)
        return asked_for

    def _with_parts(self, actions: Sequence[Standing]) -> list[Standing]:
        """Add the workers and the further ranks of each, which go with it and not otherwise."""
        whole = {action.id: action for action in actions}
        for action in actions:
            parent = action.parent
            if parent and parent not in whole and self._history.has(parent):
                raise Conflict(f"Action {action.id} is part of {parent}; remove that, and it goes too.")
            for part, ended_at in families.parts_of(self._store, action.id).items():
                if ended_at is None:
                    raise Conflict(f"Action {part}, part of {action.id}, is still stopping; try again soon.")
                whole[part] = self._removable(part)
        return list(whole.values())

    def _removable(self, id: str) -> Standing:
        action = removal.standing(self._store, id)
        if action is None:
            raise NotFound(f"There is no action {id!r}.")
        if action.ended_at is None:
            raise Conflict(f"Action {id} is {action.state}; run `rayfleet stop {id}` before removing it.")
        if reader := removal.live_reader(self._store, id):
            raise Conflict(f"Action {reader} needs the outputs of {id} as an input; wait for it, or stop it.")
        return action

    def _check_groups(self, actions: Sequence[Standing]) -> None:
        """A group goes whole, as what was left of it could not start again."""
        given = {action.id for action in actions}
        for group, member in {action.group: action.id for action in actions if action.group}.items():
            if others := [id for id in self._history.group(group) if id not in given]:
                raise Conflict(f"Action {member} is in a group; remove it together with {' '.join(others)}.")

    def _release_trees(self, action: Standing) -> None:
        """End the grace of its trees, or fetching them just before would keep them for a while.

        An input that was asked for after the action's end keeps its grace: a submission is about to name it.
        """
        catalog = self._inventory.catalog
        if action.snapshot and catalog.names_of_tree(action.snapshot) == 1:
            catalog.set_times(action.snapshot, 0, 0)
            catalog.keep_object(action.snapshot, 0)  # if it is a tar of the first release
        inputs = (catalog.tree(row.tree) for row in self._inventory.references.inputs(action.id) if row.tree)
        for tree in filter(None, inputs):
            if max(tree.used_at, tree.committed_at) <= (action.ended_at or 0):
                catalog.set_times(tree.id, 0, 0)
