"""Format 5: actions that are part of another, as the workers of its Ray cluster or its further ranks."""

import sqlite3

_STATEMENTS = (
    "ALTER TABLE actions ADD COLUMN parent TEXT",
    "ALTER TABLE actions ADD COLUMN dropped_cost REAL DEFAULT 0",  # of its workers that are no longer kept
    "ALTER TABLE removed_attempts ADD COLUMN parent TEXT",
    "CREATE INDEX actions_by_parent ON actions (parent, ended_at, group_id) WHERE parent IS NOT NULL",
    """CREATE INDEX live_workers ON actions (seq)
    WHERE parent NOT NULL AND group_id IS NULL AND ended_at IS NULL""",
    # A worker never runs again, so only its parent decides for how long their code and inputs are kept.
    """CREATE TRIGGER worker_ended AFTER UPDATE OF ended_at ON actions
    WHEN new.ended_at NOT NULL AND new.parent NOT NULL AND new.group_id IS NULL BEGIN
    DELETE FROM inputs WHERE action = new.id;
    UPDATE actions SET code = NULL WHERE seq = new.seq;
    END""",
)


def apply(db: sqlite3.Connection) -> None:
    for statement in _STATEMENTS:
        db.execute(statement)
