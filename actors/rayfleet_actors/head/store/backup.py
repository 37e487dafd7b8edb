"""Packs what the head keeps into one archive, so that it outlasts the head, and unpacks it on the next.

`python -m rayfleet_actors.backup FILE [--final]` runs on a head that is about to be terminated.
"""

import argparse
import json
import shutil
import sqlite3
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rayfleet.errors import StoreError
from rayfleet.storage.files import state_folder
from rayfleet_actors.head.scheduler.views.saved_history import SavedHistory
from rayfleet_actors.head.store.database import HEAD_FOLDER, SEAL_FILE, STORE_FILE, Store

RESTORE_FILE = "restore.tar"
_SHUT_DOWN = "the cluster was shut down"


def save(head: Path, archive: Path, final: bool) -> None:
    """With `final` the cluster is going away: what is live is recorded as stopped in the archive."""
    (head / SEAL_FILE).touch()
    try:
        with tempfile.TemporaryDirectory(dir=head.parent) as scratch:
            _copy_store(head / STORE_FILE, Path(scratch) / STORE_FILE)
            if final:
                _close_the_books(Path(scratch))
            archive.touch(mode=0o600)
            with tarfile.open(archive, "w") as tar:
                tar.add(Path(scratch) / STORE_FILE, STORE_FILE)
                for entry in sorted(head.iterdir()):
                    if not entry.name.startswith((STORE_FILE, ".")):
                        tar.add(entry, entry.name)
    except BaseException:
        (head / SEAL_FILE).unlink()
        raise


def _copy_store(source: Path, target: Path) -> None:
    target.touch(mode=0o600)
    with closing(sqlite3.connect(source, timeout=60, isolation_level=None)) as live:
        live.execute("BEGIN IMMEDIATE")  # waits out a transaction that began before the seal
        live.execute("ROLLBACK")
        with closing(sqlite3.connect(target)) as copy:
            live.backup(copy)


def _close_the_books(folder: Path) -> None:
    now = time.time()
    with closing(Store(folder)) as store, store.transaction():
        store.write(
            "INSERT INTO events (at, type, subject, data) SELECT ?, 'action.state', id, json_object('state', "
            "'stopped', 'reason', ?, 'attempt', json_extract(record, '$.number'), 'exit_code', NULL, 'node', "
            "NULL, 'name', name, 'project', project, 'labels', json(coalesce(json_extract(spec, '$.labels'), "
            "'{}')), 'user', json_extract(record, '$.user')) FROM actions WHERE ended_at IS NULL",
            (now, _SHUT_DOWN),
        )
        ending = {"reason": _SHUT_DOWN, "ended_at": now}
        patch = "ended_at = ?, record = json_patch(record, ?) WHERE ended_at IS NULL"
        store.write(f"UPDATE attempts SET {patch}", (now, json.dumps(ending)))
        store.write(
            f"UPDATE actions SET state = 'stopped', {patch}", (now, json.dumps(ending | {"state": "stopped"}))
        )
        store.write("UPDATE rentals SET open = 0, seen_at = ? WHERE open", (now,))
        # Or the next `ray up` would rent machines that nobody has asked it for.
        store.write("DELETE FROM shelves WHERE shelf IN ('nodes', 'services')")


def restore(state: Path) -> None:
    """Unpack the archive that the provider has put on a new head. A head that has a store keeps its own."""
    head, archive = state / HEAD_FOLDER, state / RESTORE_FILE
    if archive.exists() and not (head / STORE_FILE).exists():
        with tempfile.TemporaryDirectory(dir=state) as scratch:
            _unpack(archive, Path(scratch) / HEAD_FOLDER)
            shutil.rmtree(head, ignore_errors=True)
            (Path(scratch) / HEAD_FOLDER).rename(head)
    archive.unlink(missing_ok=True)
    (head / SEAL_FILE).unlink(missing_ok=True)


def _unpack(archive: Path, folder: Path, only: str | None = None) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "tar_filter", None)  # Debian 12's Python has none
            tar.extractall(folder, [tar.getmember(only)] if only else None)
    except (tarfile.TarError, KeyError, EOFError) as error:
        raise StoreError(
            f"The saved history {archive} is damaged ({error}). Move it away to start with an empty history."
        ) from error


@contextmanager
def open_history(archive: Path) -> Iterator[SavedHistory]:
    with tempfile.TemporaryDirectory() as scratch:
        _unpack(archive, Path(scratch), only=STORE_FILE)
        with closing(Store(Path(scratch))) as store:
            yield SavedHistory(store)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--final", action="store_true")
    arguments = parser.parse_args()
    head = state_folder() / HEAD_FOLDER
    if not (head / STORE_FILE).exists():
        raise SystemExit("This head has no store, so there is nothing to save.")
    save(head, arguments.file.expanduser(), arguments.final)
