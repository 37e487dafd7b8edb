"""The SQLite file: opening it, its transactions, and shelves of small records."""

import json
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

from rayfleet.errors import StoreError
from rayfleet.storage.files import private_folder
from rayfleet_actors.head.store import migrations, upgrade
from rayfleet_actors.head.store.journal import COUNT_COMMIT, Journal, Statement

HEAD_FOLDER = "head"  # in the head's state folder: the store, logs, outputs, code and keys
STORE_FILE = "fleet.db"
# While this file exists nothing is written, so a backup has all that was ever acknowledged.
SEAL_FILE = "fleet.db.sealed"

_Loaded = TypeVar("_Loaded")

logger = logging.getLogger(__name__)


class Store:
    """The head's database. A commit has reached the disk when it returns.

    Opening it migrates an older format. Without a folder, it lives in memory. With `scratch_of`, the folder
    has a throwaway copy of that file: errors name the file, and no further copy is kept before migrating.
    """

    def __init__(self, folder: Path | None, *, scratch_of: Path | None = None) -> None:
        self.path = private_folder(folder) / STORE_FILE if folder else None
        self._shown_as = scratch_of or self.path
        self._seal = str(folder / SEAL_FILE) if folder else None
        self._reported: set[str] = set()
        self.before_write: Callable[[], None] = lambda: None  # may free some of the disk
        self.journal: Journal | None = None  # is given every commit, if the store has a copy
        self._uncommitted: list[Statement] = []
        try:
            self._open(keep_copy=scratch_of is None)
        except (sqlite3.Error, OSError) as error:
            raise self._explained(error) from error

    def _open(self, keep_copy: bool) -> None:
        if self.path and not self.path.exists():
            self.path.touch(mode=0o600)  # SQLite gives its journal the same mode
        self.db = sqlite3.connect(self.path or ":memory:", isolation_level=None, check_same_thread=False)
        # By default, one row with a broken character would fail a whole query.
        self.db.text_factory = methodcaller("decode", "utf-8", "replace")
        try:
            self._prepare(keep_copy)
        except BaseException:
            self.db.close()
            raise

    def _prepare(self, keep_copy: bool) -> None:
        found = upgrade.known_format(self.db, self._shown_as)
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute("PRAGMA synchronous = FULL")
        verdict = self.db.execute("PRAGMA quick_check(1)").fetchone()[0]
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict.splitlines()[-1])
        if found < migrations.current_format():
            self.check_writable()
            upgrade.migrate(self.db, self._shown_as, self.path if keep_copy else None)

    def close(self) -> None:
        self.db.close()

    def rows(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        try:
            changes_before = self.db.total_changes
            found = self.db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._explained(error) from error
        self._note(sql, values, changes_before)
        return found

    def write(self, sql: str, values: Sequence[object] = ()) -> int:
        """Run one change, and return the id of an inserted row. Outside a transaction it commits at once."""
        if not self.db.in_transaction:
            with self.transaction():
                return self.write(sql, values)
        try:
            changes_before = self.db.total_changes
            row = self.db.execute(sql, values).lastrowid or 0
        except sqlite3.Error as error:
            raise self._explained(error) from error
        self._note(sql, values, changes_before)
        return row

    def _note(self, sql: str, values: Sequence[object], changes_before: int) -> None:
        """Keep a statement for the journal, if it changed a row. A restore runs it again as it is."""
        if self.journal is None or self.db.total_changes == changes_before:
            return
        if self.db.in_transaction:
            self._uncommitted.append((sql, tuple(values)))
        else:
            self.journal.give_up()  # it was committed without a number

    def check_writable(self) -> None:
        if self._seal and os.path.exists(self._seal):
            raise StoreError("The head is being replaced or shut down. Try again once `ray up` has finished.")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.before_write()
        self.rows("BEGIN IMMEDIATE")
        self._uncommitted = []
        try:
            self.check_writable()
            yield
            self._commit()
        except BaseException:
            if self.db.in_transaction:
                self.rows("ROLLBACK")
            raise

    def _commit(self) -> None:
        statements, self._uncommitted = self._uncommitted, []
        if self.journal is None or not statements:
            self.rows("COMMIT")
            return
        try:
            self.rows(COUNT_COMMIT)
            self.rows("COMMIT")
        except StoreError:
            self.journal.give_up()  # after a disk's error, the file may or may not have the commit
            raise
        self.journal.add(statements)

    def outside_changes(self) -> int:
        """Give a number that changes whenever another process commits, which no journal would notice."""
        return int(self.rows("PRAGMA data_version")[0][0])

    def shelf(self, name: str) -> "Shelf":
        return Shelf(self, name)

    def report_unreadable(self, what: str, error: Exception) -> None:
        """Log a row that cannot be read, once however often it is met."""
        if what not in self._reported:
            self._reported.add(what)
            logger.error("The store %s has %s, which cannot be read: %s", self._shown_as, what, error)

    def _explained(self, error: Exception) -> StoreError:
        if type(error) is sqlite3.DatabaseError:
            return StoreError(
                f"The scheduler's store {self._shown_as} is damaged ({error}). Put a backup in its place, "
                "or move it away to start with an empty history; then run `ray up` again."
            )
        return StoreError(
            f"The scheduler cannot use its store {self._shown_as} ({error}), so nothing was changed. "
            "Free some disk space on the head, then try again."
        )


class Shelf:
    """JSON values by key. A value that is not JSON is reported, and counts as absent."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name

    def __contains__(self, key: str) -> bool:
        """Say whether the key has a value, even one that cannot be read."""
        return bool(self._store.rows("SELECT 1 FROM shelves WHERE shelf = ? AND key = ?", (self._name, key)))

    def get(self, key: str) -> Any:
        sql = "SELECT key, value FROM shelves WHERE shelf = ? AND key = ?"
        found = self._decoded(self._store.rows(sql, (self._name, key)))
        return found[0][1] if found else None

    def put(self, key: str, value: object) -> None:
        self._store.write("REPLACE INTO shelves VALUES (?, ?, ?)", (self._name, key, json.dumps(value)))

    def delete(self, key: str) -> None:
        self._store.write("DELETE FROM shelves WHERE shelf = ? AND key = ?", (self._name, key))

    def items(self) -> list[tuple[str, Any]]:
        sql = "SELECT key, value FROM shelves WHERE shelf = ? ORDER BY key"
        return self._decoded(self._store.rows(sql, (self._name,)))

    def loaded(self, load: Callable[[Any], _Loaded]) -> dict[str, _Loaded]:
        """Load every value. One for which `load` raises is reported, left out, and kept in the store."""
        found = {}
        for key, value in self.items():
            try:
                found[key] = load(value)
            except Exception as error:  # JSON of the wrong shape can fail in any way.
                self._report(key, error)
        return found

    def number(self, key: str) -> float | None:
        """Get a value that should be a number. Any other is reported, and counts as absent."""
        value = self.get(key)
        if value is None or isinstance(value, int | float):
            return value
        self._report(key, ValueError("it is not a number"))
        return None

    def keys(self) -> list[str]:
        """List every key, also those whose value cannot be read."""
        sql = "SELECT key FROM shelves WHERE shelf = ? ORDER BY key"
        return [key for (key,) in self._store.rows(sql, (self._name,))]

    def _decoded(self, rows: list[tuple[str, str]]) -> list[tuple[str, Any]]:
        readable = []
        for key, text in rows:
            try:
                readable.append((key, json.loads(text)))
            except (ValueError, RecursionError) as error:
                self._report(key, error)
        return readable

    def _report(self, key: str, error: Exception) -> None:
        self._store.report_unreadable(f"the entry {key!r} of its shelf {self._name!r}", error)
