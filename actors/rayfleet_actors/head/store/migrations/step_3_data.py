"""Format 3: the catalog of stored objects and trees, and who names them."""

import sqlite3

_CATALOG = (
    """CREATE TABLE objects (
    name TEXT PRIMARY KEY, size INTEGER NOT NULL, state TEXT NOT NULL, trees INTEGER NOT NULL DEFAULT 0,
    offers INTEGER NOT NULL DEFAULT 0, kept_until REAL NOT NULL DEFAULT 0,
    wanted_until REAL NOT NULL DEFAULT 0, origin TEXT
    ) WITHOUT ROWID""",
    "CREATE INDEX objects_in_no_tree ON objects (name) WHERE trees = 0",
    "CREATE INDEX objects_offered ON objects (name, kept_until, size) WHERE state = 'offered'",
    "CREATE INDEX objects_doomed ON objects (name) WHERE state = 'doomed'",
    "CREATE INDEX objects_elsewhere ON objects (name) WHERE origin IS NOT NULL",
    """CREATE TABLE trees (
    id TEXT PRIMARY KEY, manifest TEXT, size INTEGER NOT NULL, files INTEGER NOT NULL, used_at REAL NOT NULL,
    committed_at REAL NOT NULL DEFAULT 0
    )""",
    """CREATE TABLE contents (
    tree TEXT NOT NULL, object TEXT NOT NULL, PRIMARY KEY (tree, object)
    ) WITHOUT ROWID""",
    "CREATE INDEX contents_by_object ON contents (object)",
    "CREATE TABLE loose_trees (id TEXT PRIMARY KEY)",
    "CREATE TABLE stored_bytes (total INTEGER NOT NULL)",
    "INSERT INTO stored_bytes VALUES (0)",
)

_COUNTS = (
    """CREATE TRIGGER object_added AFTER INSERT ON objects
    BEGIN UPDATE stored_bytes SET total = total + new.size; END""",
    """CREATE TRIGGER object_resized AFTER UPDATE OF size ON objects WHEN new.size != old.size
    BEGIN UPDATE stored_bytes SET total = total + new.size - old.size; END""",
    """CREATE TRIGGER object_removed AFTER DELETE ON objects
    BEGIN UPDATE stored_bytes SET total = total - old.size; END""",
    """CREATE TRIGGER content_added AFTER INSERT ON contents
    BEGIN UPDATE objects SET trees = trees + 1 WHERE name = new.object; END""",
    """CREATE TRIGGER content_removed AFTER DELETE ON contents
    BEGIN UPDATE objects SET trees = trees - 1 WHERE name = old.object; END""",
)

_REFERENCES = (
    "CREATE TABLE snapshots (action TEXT PRIMARY KEY, tree TEXT NOT NULL, record TEXT NOT NULL)",
    "CREATE INDEX snapshots_by_tree ON snapshots (tree)",
    """CREATE TABLE inputs (
    action TEXT NOT NULL, name TEXT NOT NULL, source TEXT, tree TEXT, size INTEGER NOT NULL,
    PRIMARY KEY (action, name)
    )""",
    "CREATE INDEX inputs_by_tree ON inputs (tree) WHERE tree IS NOT NULL",
    "CREATE INDEX inputs_by_source ON inputs (source) WHERE source IS NOT NULL",
    "CREATE INDEX actions_by_code ON actions (code) WHERE code IS NOT NULL",
    """CREATE TABLE removed_attempts (
    action TEXT NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL NOT NULL,
    share REAL NOT NULL, whole_share REAL NOT NULL, project TEXT, labels TEXT NOT NULL
    )""",
    "CREATE INDEX removed_attempts_by_action ON removed_attempts (action)",
)


def apply(db: sqlite3.Connection) -> None:
    for statement in (*_CATALOG, *_COUNTS, *_REFERENCES):
        db.execute(statement)
