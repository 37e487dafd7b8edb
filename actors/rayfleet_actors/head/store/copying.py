"""What the copy does with a store's file: reads it beside the scheduler, and replays commits into it."""

import json
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, Any

from rayfleet.errors import StoreError
from rayfleet_actors.head.store import upgrade
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.journal import COUNT_COMMIT, Statement
from rayfleet_actors.protocol.messages import AttemptKey

SHELF = "copy"
_EPOCHS_KEPT = 100
_SMALL_BYTES = 32 * 2**20
_ROOM_NEEDED = 3  # times the store's size
_LAST_ACTIVE = """
    SELECT max(coalesce((SELECT at FROM events ORDER BY number DESC LIMIT 1), 0),
               coalesce((SELECT max(seen_at) FROM rentals), 0))
"""


@dataclass(frozen=True)
class Position:
    """Where in its history a store is."""

    history: str | None  # None if it was never copied
    epochs: list[str]  # the ids of the epochs that it has been through, the latest last
    commits: int
    active_at: float


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a store of any format as it is, without migrating it."""
    try:
        with closing(upgrade.connect(path)) as db:
            yield db
    except sqlite3.Error as error:
        raise StoreError(
            f"The store {path} cannot be used ({error}). If the disk has room, move that file away and run "
            "`rayfleet up`, which restores it from the bucket."
        ) from error


def _shelf(db: sqlite3.Connection, name: str) -> dict[str, Any]:
    rows = db.execute("SELECT key, value FROM shelves WHERE shelf = ? AND json_valid(value)", (name,))
    return {key: json.loads(value) for key, value in rows}


def read_shelf(path: Path, name: str) -> dict[str, Any]:
    with _opened(path) as db:
        return _shelf(db, name)


def read_position(path: Path) -> Position | None:
    """Read a store's position, or give None if there is no store."""
    if not path.exists():
        return None
    with _opened(path) as db:
        if upgrade.known_format(db, path) == 0:
            return None
        shelf = _shelf(db, SHELF)
        (active_at,) = db.execute(_LAST_ACTIVE).fetchone()
    return Position(shelf.get("history"), shelf.get("epochs", []), shelf.get("commits", 0), active_at)


def last_commit(store: Store) -> int:
    return int(store.shelf(SHELF).number("commits") or 0)


def enter_epoch(store: Store, history: str, epoch_id: str) -> None:
    shelf = store.shelf(SHELF)
    shelf.put("history", history)
    shelf.put("epochs", [*(shelf.get("epochs") or []), epoch_id][-_EPOCHS_KEPT:])
    shelf.put("commits", last_commit(store))


def leave_epoch(store: Store) -> None:
    shelf = store.shelf(SHELF)
    shelf.put("epochs", shelf.get("epochs")[:-1])


def skip_events(store: Store, count: int) -> None:
    if not store.rows("SELECT 1 FROM sqlite_sequence WHERE name = 'events'"):
        store.write("INSERT INTO sqlite_sequence VALUES ('events', 0)")
    store.write("UPDATE sqlite_sequence SET seq = seq + ? WHERE name = 'events'", (count,))


@contextmanager
def frozen(path: Path, scratch: Path | None) -> Iterator[tuple[int, IO[bytes]]]:
    """Give the number of the last commit, and the store's bytes as of then. Writers go on meanwhile.

    A large store goes through a file in `scratch`, unless that might fill the disk under the scheduler.
    """
    size = path.stat().st_size
    with _opened(path) as db:
        db.execute("BEGIN")
        number = _shelf(db, SHELF)["commits"]
        if scratch is None or size <= _SMALL_BYTES or shutil.disk_usage(scratch).free < _ROOM_NEEDED * size:
            content: IO[bytes] = BytesIO(db.serialize())
        else:
            draft = scratch / path.name
            with closing(upgrade.connect(draft)) as copy:
                copy.execute("PRAGMA journal_mode = OFF")
                copy.execute("PRAGMA synchronous = OFF")
                db.backup(copy)
            content = draft.open("rb")
    with content:
        yield number, content


def replay(path: Path, commits: Iterable[list[Statement]]) -> None:
    """Apply commits to a store in the format in which they were made."""
    with _opened(path) as db:
        db.execute("BEGIN")
        for statements in commits:
            for sql, values in statements:
                db.execute(sql, values)
            db.execute(COUNT_COMMIT)
        db.execute("COMMIT")


def placings(store: Store, action: str) -> dict[AttemptKey, float]:
    """Say when each attempt of an action was placed."""
    rows = store.rows("SELECT number, placed_at FROM attempts WHERE action = ?", (action,))
    return {AttemptKey(action, number): placed_at for number, placed_at in rows}


def all_placings(path: Path) -> dict[AttemptKey, float]:
    """Say when every attempt was placed, the latest first."""
    with _opened(path) as db:
        rows = db.execute("SELECT action, number, placed_at FROM attempts ORDER BY placed_at DESC")
        return {AttemptKey(action, number): placed_at for action, number, placed_at in rows}
