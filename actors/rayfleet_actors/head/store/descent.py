"""Tells whether one backup carries on from another, so that the older is no longer needed."""

from contextlib import closing
from pathlib import Path

from rayfleet_actors.head.store import backup, upgrade
from rayfleet_actors.head.store.database import STORE_FILE, Store
from rayfleet_actors.head.store.rows import json_field
from rayfleet_actors.head.store.shutdown import ANCESTORS


def note_ancestor(head: Path, saved_at: float) -> None:
    """Note in a store, of any format, the backup from which it was restored."""
    with closing(upgrade.connect(head / STORE_FILE)) as db:
        db.execute("REPLACE INTO shelves VALUES (?, ?, 'true')", (ANCESTORS, repr(saved_at)))


def actions_only_in(older: Path, newer: Path) -> int:
    """Count the older backup's actions that the newer lacks, unless it has had them and removed them."""
    with backup.open_store(newer) as store:
        if repr(backup.saved_at(older)) in store.shelf(ANCESTORS):
            return 0
        kept = _actions(store)
    with backup.open_store(older) as store:
        return len(_actions(store) - kept)


def _actions(store: Store) -> set[tuple[str, float]]:
    """List the actions, each with its time, as users may give the same id to different ones."""
    return set(store.rows(f"SELECT id, {json_field('record', 'submitted_at')} FROM actions"))
