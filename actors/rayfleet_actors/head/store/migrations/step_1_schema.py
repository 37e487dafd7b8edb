"""Format 1: the tables of the first release."""

import sqlite3

_STATEMENTS = (
    """CREATE TABLE actions (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT, project TEXT, service TEXT,
    group_id TEXT, code TEXT, state TEXT NOT NULL, ended_at REAL, spec TEXT NOT NULL, record TEXT NOT NULL
    )""",
    "CREATE INDEX actions_by_state ON actions (state, seq)",
    "CREATE INDEX actions_by_name ON actions (name) WHERE name IS NOT NULL",
    "CREATE INDEX actions_by_service ON actions (service) WHERE service IS NOT NULL",
    "CREATE INDEX actions_by_group ON actions (group_id) WHERE group_id IS NOT NULL",
    "CREATE INDEX actions_by_end ON actions (ended_at) WHERE ended_at IS NOT NULL",
    """CREATE TABLE attempts (
    action TEXT NOT NULL, number INTEGER NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL,
    share REAL NOT NULL, whole_share REAL NOT NULL, price REAL, record TEXT NOT NULL, samples TEXT,
    UNIQUE (action, number)
    )""",
    """CREATE TABLE rentals (
    node TEXT NOT NULL, type TEXT NOT NULL, price REAL, started_at REAL NOT NULL, seen_at REAL NOT NULL,
    open INTEGER NOT NULL
    )""",
    """CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, type TEXT NOT NULL, subject TEXT NOT NULL,
    data TEXT NOT NULL
    )""",
    """CREATE TABLE shelves (
    shelf TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (shelf, key)
    )""",
)


def apply(db: sqlite3.Connection) -> None:
    for statement in _STATEMENTS:
        db.execute(statement)
