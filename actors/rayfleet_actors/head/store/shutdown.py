"""Records in a store that its cluster was shut down, so that nothing runs or is rented again."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from rayfleet_actors.head.store import upgrade
from rayfleet_actors.head.store.database import STORE_FILE, Store
from rayfleet_actors.head.store.rows import LABELS, json_field

# The shelf that names, by their times, the backups from which a store has grown.
ANCESTORS = "ancestors"

_WHY = {"reason": "the cluster was shut down", "reason_code": "cluster_shut_down"}

_ANNOUNCE_ENDINGS = f"""
    INSERT INTO events (at, type, subject, data)
    SELECT ?, 'action.state', id, json_patch(json_object(
        'state', 'stopped', 'attempt', {json_field("record", "number")}, 'exit_code', NULL, 'node', NULL,
        'name', name, 'project', project, 'labels', json({LABELS}), 'user', {json_field("record", "user")}
    ), ?)
    FROM actions WHERE ended_at IS NULL
"""
# A record that is not JSON stays as it is: its columns say that it has ended.
_END_THE_LIVE = """
    ended_at = ?, record = iif(json_valid(record), json_patch(record, ?), record) WHERE ended_at IS NULL
"""


def record_shutdown(store: Store, now: float) -> None:
    attempt_ending = _WHY | {"ended_at": now}
    action_ending = attempt_ending | {"state": "stopped"}
    with store.transaction():
        store.write(_ANNOUNCE_ENDINGS, (now, json.dumps(_WHY)))
        store.write(f"UPDATE attempts SET {_END_THE_LIVE}", (now, json.dumps(attempt_ending)))
        store.write(
            f"UPDATE actions SET state = 'stopped', {_END_THE_LIVE}", (now, json.dumps(action_ending))
        )
        store.write("UPDATE rentals SET open = 0, seen_at = ? WHERE open", (now,))
        # Or the next `ray up` would rent machines that nobody has asked it for.
        store.write("DELETE FROM shelves WHERE shelf IN ('nodes', 'services')")
        # The backup and the bucket's copy are given the same time, so it holds whichever was restored.
        store.shelf(ANCESTORS).put(repr(now), True)


def count_placed(head: Path) -> int | None:
    """Count the attempts that may have a process, in a store that no scheduler serves. None if unreadable."""
    try:
        with closing(upgrade.connect(head / STORE_FILE)) as db:
            return int(db.execute("SELECT count(*) FROM attempts WHERE ended_at IS NULL").fetchone()[0])
    except sqlite3.Error:
        return None
