"""Format 4: who held each rental, sets of namesakes, and what keeps queries short in a long history."""

import sqlite3

_ADDITIONS = (
    "ALTER TABLE rentals ADD COLUMN holder TEXT",
    """CREATE TABLE namesakes (
    action TEXT PRIMARY KEY, token TEXT NOT NULL
    ) WITHOUT ROWID""",
)

_INDEXES = (
    "CREATE INDEX namesakes_by_token ON namesakes (token)",
    "CREATE INDEX rentals_by_node ON rentals (node, seen_at)",
    "CREATE INDEX rentals_open ON rentals (node) WHERE open",
    "CREATE INDEX attempts_by_end ON attempts (ended_at)",
    "CREATE INDEX removed_attempts_by_end ON removed_attempts (ended_at)",
    "CREATE INDEX actions_live_by_name ON actions (name) WHERE name IS NOT NULL AND ended_at IS NULL",
)

_COUNTS = (
    "CREATE TABLE state_counts (state TEXT PRIMARY KEY, actions INTEGER NOT NULL) WITHOUT ROWID",
    "INSERT INTO state_counts SELECT state, count(*) FROM actions GROUP BY state",
    """CREATE TRIGGER action_added AFTER INSERT ON actions BEGIN
    INSERT INTO state_counts VALUES (new.state, 1) ON CONFLICT (state) DO UPDATE SET actions = actions + 1;
    END""",
    """CREATE TRIGGER action_moved AFTER UPDATE OF state ON actions WHEN new.state != old.state BEGIN
    UPDATE state_counts SET actions = actions - 1 WHERE state = old.state;
    INSERT INTO state_counts VALUES (new.state, 1) ON CONFLICT (state) DO UPDATE SET actions = actions + 1;
    END""",
    """CREATE TRIGGER action_removed AFTER DELETE ON actions BEGIN
    UPDATE state_counts SET actions = actions - 1 WHERE state = old.state;
    END""",
)


def apply(db: sqlite3.Connection) -> None:
    for statement in (*_ADDITIONS, *_INDEXES, *_COUNTS):
        db.execute(statement)
