"""Runs a store's pending migrations, and keeps a copy of the older file to go back to."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rayfleet.errors import NewerFormat, StoreError
from rayfleet.storage.files import sync_to_disk
from rayfleet_actors.head.store import migrations

_LOCK_SECONDS = 60


class NewerStore(NewerFormat, StoreError):
    """The store was written by a later release, so the head cannot serve."""


def known_format(db: sqlite3.Connection, where: object) -> int:
    """Read the store's format, which is 0 for an empty file. A newer one than ours is refused."""
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    current = migrations.current_format()
    if found > current:
        raise NewerStore(f"The store {where}", found, current)
    if found < 0:
        raise sqlite3.DatabaseError(f"its format number is {found}")
    return found


def migrate(db: sqlite3.Connection, where: object, keep_copy_of: Path | None) -> None:
    """Run every pending step in one transaction, so that the store has either its old format or ours."""
    db.execute("BEGIN IMMEDIATE")
    # Read under the lock, as another process may have migrated it meanwhile.
    found = known_format(db, where)
    current = migrations.current_format()
    copy = None
    try:
        if keep_copy_of and 0 < found < current:
            copy = keep_copy_of.with_name(f"{keep_copy_of.name}.format-{found}")
            copy_store(keep_copy_of, copy)
        with _transaction_kept_open(db):
            for step in migrations.STEPS[found:]:
                step(db)
        db.execute(f"PRAGMA user_version = {current}")
        db.execute("COMMIT")
    except Exception as error:
        db.rollback()
        if found == 0:
            raise
        if copy and known_format(db, where) == found:
            copy.unlink(missing_ok=True)  # it equals the store, and the disk may be short of room
        raise _not_migrated(where, found, current, error) from error


def copy_store(source: Path, target: Path) -> None:
    """Copy what has been committed into one file, which is whole and on disk once it has its name."""
    draft = target.with_name(f"{target.name}.part")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    try:
        with closing(connect(source)) as original, closing(connect(draft)) as copy:
            copy.execute("PRAGMA journal_mode = OFF")  # or a kill would leave a journal for the next draft
            original.backup(copy)
        sync_to_disk(draft)
        os.replace(draft, target)
        sync_to_disk(target.parent)
    finally:
        draft.unlink(missing_ok=True)


def connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=_LOCK_SECONDS, isolation_level=None)


@contextmanager
def _transaction_kept_open(db: sqlite3.Connection) -> Iterator[None]:
    """Make a step fail if it tries to commit, as `executescript` does unasked."""

    def authorize(operation: int, *_details: str | None) -> int:
        return sqlite3.SQLITE_DENY if operation == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK

    db.set_authorizer(authorize)
    try:
        yield
    finally:
        db.set_authorizer(None)


def _not_migrated(where: object, found: int, current: int, error: Exception) -> StoreError:
    code = getattr(error, "sqlite_errorname", "")
    if isinstance(error, OSError) or code.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
        cause = str(error)
        fix = "Free disk space for about three times its size, then try again."
    else:
        cause = repr(error)
        fix = "Go back to the rayfleet that wrote it, and report this error."
    return StoreError(
        f"The store {where} could not be migrated from format {found} to {current} ({cause}). "
        f"It is unchanged. {fix}"
    )
