"""Decides which snapshot is an action's outputs. Synchronous, as the inventory is."""

from dataclasses import replace

from rayfleet.errors import Conflict, NotFound, Unavailable
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.artifacts.inventory import Inventory
from rayfleet_actors.head.store import removal
from rayfleet_actors.protocol.messages import AttemptKey


def may_save(inventory: Inventory, key: AttemptKey, taking_over: bool) -> bool:
    """Say whether an attempt still speaks for its action, as it does until a later one is placed.

    Raises NotFound if there is no such attempt, or Unavailable if this head may yet hear of it.
    """
    action = removal.standing(inventory.store, key.action)
    last_placed = removal.last_placed(inventory.store, key.action)
    # Until an attempt is adopted, its number may be given out again, to one that would start from nothing.
    if taking_over and key.number > last_placed:
        raise Unavailable(f"The head is still taking over its nodes, and has yet to hear of {key.action}.")
    if action is None or key.number > (action.attempt or key.number):
        raise NotFound(
            f"There is no attempt {key.number} of an action {key.action}, so its outputs are not kept."
        )
    return last_placed <= key.number


def save(inventory: Inventory, key: AttemptKey, snapshot: Snapshot, taking_over: bool) -> Snapshot | None:
    """Make a snapshot the action's outputs, unless it is out of date. Gives the one that is left over."""
    snapshot = replace(snapshot, attempt=key.number)
    is_current = may_save(inventory, key, taking_over)
    saved = inventory.references.snapshot(key.action)
    if saved == snapshot:
        return None
    is_newer = is_current and (saved is None or _order(snapshot) >= _order(saved))
    tree = inventory.catalog.tree(snapshot.tree)
    if tree is None and is_newer:
        raise Conflict(f"The outputs of {key.action} are not on the head as a tree; upload them again.")
    with inventory.store.transaction():
        if tree:
            inventory.catalog.set_times(tree.id, tree.used_at, committed_at=0)  # no longer awaited
        if is_newer:
            inventory.references.put_snapshot(key.action, snapshot)
    return saved if is_newer else snapshot


def _order(snapshot: Snapshot) -> tuple[int, int]:
    return snapshot.attempt, snapshot.sequence
