"""Tells whether one backup carries on from another, so that the older is no longer needed."""

import json
from contextlib import closing
from pathlib import Path

from rayfleet_actors.head.store import backup, upgrade
from rayfleet_actors.head.store.catalog import Catalog
from rayfleet_actors.head.store.database import STORE_FILE, Store
from rayfleet_actors.head.store.rows import json_field
from rayfleet_actors.head.store.shutdown import ANCESTORS

_UNPACKED = "unpacked"  # the head had all of that backup, and not only its store through the bucket


def note_ancestor(head: Path, saved_at: float) -> None:
    """Note in a store, of any format, the backup from which it was restored."""
    with closing(upgrade.connect(head / STORE_FILE)) as db:
        db.execute(
            "REPLACE INTO shelves VALUES (?, ?, ?)", (ANCESTORS, repr(saved_at), json.dumps(_UNPACKED))
        )


def only_in(older: Path, newer: Path) -> str | None:
    """Say what the older backup has that the newer lacks. What a head has had and removed does not count."""
    with backup.open_store(newer) as store:
        descent = store.shelf(ANCESTORS).get(repr(backup.saved_at(older)))
        if descent == _UNPACKED:
            return None
        kept = _actions(store)
    with backup.open_store(older) as store:
        if not descent and (count := len(_actions(store) - kept)):
            return f"actions ({count})"
        was_copied = bool(store.shelf("copy").keys())
        if was_copied and Catalog(store).elsewhere(after="", limit=1):
            return "outputs that had not reached the bucket"
    return None


def _actions(store: Store) -> set[tuple[str, float]]:
    """List the actions, each with its time, as users may give the same id to different ones."""
    return set(store.rows(f"SELECT id, {json_field('record', 'submitted_at')} FROM actions"))
