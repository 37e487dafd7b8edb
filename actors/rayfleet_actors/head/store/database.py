"""The SQLite file: its schema, its transactions, and shelves of small records."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rayfleet.errors import StoreError
from rayfleet.storage.files import private_folder

HEAD_FOLDER = "head"  # in the head's state folder: the store, logs, outputs, code and keys
STORE_FILE = "fleet.db"
# While this file exists nothing is written, so a backup holds all that was ever acknowledged.
SEAL_FILE = "fleet.db.sealed"

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE actions (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT, project TEXT, service TEXT,
    group_id TEXT, code TEXT, state TEXT NOT NULL, ended_at REAL, spec TEXT NOT NULL, record TEXT NOT NULL
);
CREATE INDEX actions_by_state ON actions (state, seq);
CREATE INDEX actions_by_name ON actions (name) WHERE name IS NOT NULL;
CREATE INDEX actions_by_service ON actions (service) WHERE service IS NOT NULL;
CREATE INDEX actions_by_group ON actions (group_id) WHERE group_id IS NOT NULL;
CREATE INDEX actions_by_end ON actions (ended_at) WHERE ended_at IS NOT NULL;
CREATE TABLE attempts (
    action TEXT NOT NULL, number INTEGER NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL,
    share REAL NOT NULL, whole_share REAL NOT NULL, price REAL, record TEXT NOT NULL, samples TEXT,
    UNIQUE (action, number)
);
CREATE TABLE rentals (
    node TEXT NOT NULL, type TEXT NOT NULL, price REAL, started_at REAL NOT NULL, seen_at REAL NOT NULL,
    open INTEGER NOT NULL
);
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, type TEXT NOT NULL, subject TEXT NOT NULL,
    data TEXT NOT NULL
);
CREATE TABLE shelves (shelf TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (shelf, key));
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Store:
    """A commit has reached the disk when it returns. Without a folder, it lives in memory."""

    def __init__(self, folder: Path | None) -> None:
        self.path = private_folder(folder) / STORE_FILE if folder else None
        self._seal = str(folder / SEAL_FILE) if folder else None
        try:
            if self.path:
                # SQLite gives its journal the same mode.
                self.path.touch(mode=0o600)
            self.db = sqlite3.connect(self.path or ":memory:", isolation_level=None, check_same_thread=False)
            self._prepare()
        except (sqlite3.Error, OSError) as error:
            raise self._explained(error) from error

    def _prepare(self) -> None:
        version = self.db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            raise StoreError(
                f"The store {self.path} has format {version}, and this rayfleet reads up to {FORMAT}. "
                "Install the newer rayfleet that wrote it."
            )
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute("PRAGMA synchronous = FULL")
        if version == 0:
            self.db.executescript(_SCHEMA)
        elif (verdict := self.db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict.splitlines()[-1])

    def close(self) -> None:
        self.db.close()

    def rows(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        try:
            return self.db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._explained(error) from error

    def write(self, sql: str, values: Sequence[object] = ()) -> int:
        """Returns the id of an inserted row. Outside a transaction it commits at once."""
        if not self.db.in_transaction:
            self.check_writable()
        try:
            return self.db.execute(sql, values).lastrowid or 0
        except sqlite3.Error as error:
            raise self._explained(error) from error

    def check_writable(self) -> None:
        if self._seal and os.path.exists(self._seal):
            raise StoreError("The head is being replaced or shut down. Try again once `ray up` has finished.")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.rows("BEGIN IMMEDIATE")
        try:
            self.check_writable()
            yield
            self.rows("COMMIT")
        except BaseException:
            if self.db.in_transaction:
                self.rows("ROLLBACK")
            raise

    def shelf(self, name: str) -> "Shelf":
        return Shelf(self, name)

    def _explained(self, error: Exception) -> StoreError:
        if type(error) is sqlite3.DatabaseError:
            return StoreError(
                f"The scheduler's store {self.path} is damaged ({error}). Put a backup in its place, or move "
                "it away to start with an empty history; then run `ray up` again."
            )
        return StoreError(
            f"The scheduler cannot use its store {self.path} ({error}), so nothing was changed. "
            "Free some disk space on the head, then try again."
        )


class Shelf:
    """JSON values by key."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name

    def get(self, key: str) -> Any:
        rows = self._store.rows("SELECT value FROM shelves WHERE shelf = ? AND key = ?", (self._name, key))
        return json.loads(rows[0][0]) if rows else None

    def put(self, key: str, value: object) -> None:
        self._store.write("REPLACE INTO shelves VALUES (?, ?, ?)", (self._name, key, json.dumps(value)))

    def delete(self, key: str) -> None:
        self._store.write("DELETE FROM shelves WHERE shelf = ? AND key = ?", (self._name, key))

    def items(self) -> list[tuple[str, Any]]:
        rows = self._store.rows("SELECT key, value FROM shelves WHERE shelf = ? ORDER BY key", (self._name,))
        return [(key, json.loads(value)) for key, value in rows]
