"""Format 3: the catalog of stored trees, and who names them."""

import sqlite3

_STATEMENTS = (
    """CREATE TABLE trees (
    id TEXT PRIMARY KEY, manifest TEXT, size INTEGER NOT NULL, files INTEGER NOT NULL, used_at REAL NOT NULL
    )""",
    "CREATE TABLE snapshots (action TEXT PRIMARY KEY, tree TEXT NOT NULL, record TEXT NOT NULL)",
    """CREATE TABLE inputs (
    action TEXT NOT NULL, name TEXT NOT NULL, source TEXT, tree TEXT, size INTEGER NOT NULL,
    PRIMARY KEY (action, name)
    )""",
)


def apply(db: sqlite3.Connection) -> None:
    for statement in _STATEMENTS:
        db.execute(statement)
