"""Which stored trees are the environments that nodes share. They are a cache, and no action names them."""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from rayfleet_actors.head.store import upgrade
from rayfleet_actors.head.store.database import Store

SHELF = "environments"

_OBJECTS_OF_NOTHING_ELSE = f"""
    WITH cached AS (
        SELECT json_extract(value, '$.tree') AS id FROM shelves WHERE shelf = '{SHELF}' AND json_valid(value)
        EXCEPT SELECT tree FROM snapshots EXCEPT SELECT tree FROM inputs
    )
    SELECT object FROM contents JOIN objects ON name = object WHERE tree IN cached
    AND NOT EXISTS (SELECT 1 FROM actions WHERE code = 'sha256:' || object)
    GROUP BY object HAVING count(*) = max(trees)
"""


def cached_objects(store: Store) -> set[str]:
    """Name the objects that only environments have."""
    return {name for (name,) in store.rows(_OBJECTS_OF_NOTHING_ELSE)}


def cached_objects_in(file: Path) -> set[str]:
    """The same, of a store that is not open. One that is damaged, or of an older format, has none."""
    with suppress(sqlite3.Error):
        if file.exists():
            with closing(upgrade.connect(file)) as db:
                return {name for (name,) in db.execute(_OBJECTS_OF_NOTHING_ELSE)}
    return set()


def doubt_cached_objects_in(file: Path) -> None:
    """Take back that the objects which a backup leaves out are present, or an upload would not send them."""
    if names := cached_objects_in(file):
        with closing(upgrade.connect(file)) as db:
            db.execute(
                "UPDATE objects SET state = 'offered' "
                "WHERE state = 'present' AND name IN (SELECT value FROM json_each(?))",
                (json.dumps(sorted(names)),),
            )
