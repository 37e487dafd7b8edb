"""Removes every action, and looks at what is then left in storage."""

import sqlite3
import time
from contextlib import closing, suppress

from rayfleet.storage.folder_objects import FolderObjects
from rayfleet_actors.head.artifacts.inventory import RESUMABLE, TRANSFER_KEPT, batches
from rayfleet_actors.head.artifacts.layout import DATA_FOLDER, OBJECTS, object_name
from rayfleet_actors.head.store.database import HEAD_FOLDER, STORE_FILE
from rigs.waiting import until

_NAMED_TREES = "SELECT tree FROM snapshots UNION SELECT tree FROM inputs"
_IN_TRANSFER = "SELECT name FROM objects WHERE max(kept_until, wanted_until) > ?"
_IN_TREES_IN_TRANSFER = """
    SELECT tree, object FROM contents JOIN trees ON id = tree WHERE used_at > ? OR committed_at > ?
"""


def remove_everything(arena):
    """Give a line that says what stays by design, and the faults."""
    removed_trees = {tree for (tree,) in _rows(arena, _NAMED_TREES)}
    for batch in batches(arena.fleet.actions()):
        arena.fleet.delete(batch)
    with suppress(AssertionError):
        until(lambda: not _unexcused_bytes(arena, removed_trees), timeout=30, every=1)
    left = _unexcused_bytes(arena, removed_trees)
    excused = sum(_stored(arena).values()) - left
    return f"{excused} bytes stay for a while, for transfers that may go on", {"bytes left after rm": left}


def _unexcused_bytes(arena, removed_trees):
    """An upload that broke off may be resumed, and an earlier snapshot may still be being fetched."""
    now = time.time()
    excused = {name for (name,) in _rows(arena, _IN_TRANSFER, now)}
    contents = _rows(arena, _IN_TREES_IN_TRANSFER, now - TRANSFER_KEPT, now - RESUMABLE)
    excused |= {name for tree, name in contents if tree not in removed_trees}
    keys = set(map(object_name, excused))
    return sum(size for key, size in _stored(arena).items() if key not in keys)


def _stored(arena):
    if arena.bucket:
        objects = arena.bucket.objects(f"fleet/{arena.cluster.name}")
    else:
        objects = FolderObjects(arena.cluster.head.state / HEAD_FOLDER / DATA_FOLDER)
    return {listed.name: listed.size for listed in objects.listing(OBJECTS)}


def _rows(arena, sql, *values):
    store = arena.cluster.head.state / HEAD_FOLDER / STORE_FILE
    with closing(sqlite3.connect(f"file:{store}?mode=ro", uri=True)) as db:
        return db.execute(sql, values).fetchall()
