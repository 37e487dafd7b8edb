"""Packs what the head keeps into one archive, so that it outlasts the head, and unpacks it on the next."""

import json
import logging
import shutil
import sqlite3
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rayfleet.errors import NewerFormat, StoreError
from rayfleet.storage import archives
from rayfleet.storage.files import private_folder
from rayfleet.storage.versions import Format
from rayfleet_actors.head.store import upgrade
from rayfleet_actors.head.store.database import HEAD_FOLDER, SEAL_FILE, STORE_FILE, Store
from rayfleet_actors.head.store.shutdown import record_shutdown

RESTORE_FILE = "restore.tar"

ARCHIVE = Format("saved history")
# The first release wrote no manifest. It unpacks ours, and for the dot leaves it out of its next archive.
_MANIFEST = ".archive.json"
_EVERYTHING = archives.Rules(links_may_leave=True)  # an operator may have linked a folder to another disk
_STORE_ALONE = archives.Rules(only=(_MANIFEST, STORE_FILE))

logger = logging.getLogger(__name__)


def save(head: Path, archive: Path, final: bool) -> None:
    """Seal the store against writes, and pack the head's folder.

    With `final` the cluster is going away, so what is live is recorded as stopped in the archive.
    """
    seal = head / SEAL_FILE
    seal.touch()
    try:
        with tempfile.TemporaryDirectory(dir=head.parent) as scratch:
            _copy_sealed_store(head / STORE_FILE, Path(scratch) / STORE_FILE)
            manifest = _shut_down_copy(Path(scratch), head / STORE_FILE) if final else {}
            ARCHIVE.write(Path(scratch) / _MANIFEST, manifest)
            _pack(archive, [Path(scratch) / _MANIFEST, Path(scratch) / STORE_FILE, *_other_contents(head)])
    except BaseException:
        seal.unlink()
        raise


def _copy_sealed_store(source: Path, target: Path) -> None:
    with closing(upgrade.connect(source)) as live:
        live.execute("BEGIN IMMEDIATE")  # waits out a transaction that began before the seal
        live.execute("ROLLBACK")
    upgrade.copy_store(source, target)


def _shut_down_copy(scratch: Path, original: Path) -> dict[str, float]:
    """Record the shutdown in the copy, and return what the manifest must say."""
    now = time.time()
    try:
        with closing(Store(scratch, scratch_of=original)) as store:
            record_shutdown(store, now)
    except StoreError as error:
        # A store that this release cannot open is still worth saving. Whoever can, records the shutdown.
        logger.warning("The store is saved as it is. %s", error)
        return {"unrecorded_shutdown_at": now}
    return {}


def _other_contents(head: Path) -> list[Path]:
    """List all but the store, its journal, its seal, its copies of older formats, and drafts."""
    return [entry for entry in sorted(head.iterdir()) if not entry.name.startswith((STORE_FILE, "."))]


def _pack(archive: Path, entries: list[Path]) -> None:
    archive.touch(mode=0o600)
    with tarfile.open(archive, "w") as tar:
        for entry in entries:
            tar.add(entry, entry.name)


def restore(state: Path) -> None:
    """Unpack the archive that the provider has put on a new head. A head that has a store keeps its own.

    An archive that is damaged, or of a newer format, is refused before anything is deleted.
    """
    head = state / HEAD_FOLDER
    archive = state / RESTORE_FILE
    if archive.exists() and not (head / STORE_FILE).exists():
        with tempfile.TemporaryDirectory(dir=state) as scratch:
            unpacked = private_folder(Path(scratch) / HEAD_FOLDER)
            _unpack(archive, unpacked, _EVERYTHING)
            shutil.rmtree(head, ignore_errors=True)
            unpacked.rename(head)
    archive.unlink(missing_ok=True)
    (head / SEAL_FILE).unlink(missing_ok=True)


@contextmanager
def open_store(archive: Path) -> Iterator[Store]:
    """Open a scratch copy of an archive's store. Only that copy is migrated."""
    with tempfile.TemporaryDirectory() as scratch:
        _unpack(archive, Path(scratch), _STORE_ALONE)
        with closing(Store(Path(scratch), scratch_of=archive)) as store:
            yield store


def _unpack(archive: Path, folder: Path, rules: archives.Rules) -> None:
    """Unpack an archive into an empty folder, and check that this release knows its formats."""
    try:
        with archive.open("rb") as file:
            archives.unpack(file, folder, rules)
        shut_down_at = _take_manifest(folder, archive).get("unrecorded_shutdown_at")
        if not (folder / STORE_FILE).exists():
            raise ValueError(f"it has no {STORE_FILE}")
        with closing(upgrade.connect(folder / STORE_FILE)) as db:
            upgrade.known_format(db, archive)
    except NewerFormat:
        raise
    except (archives.BadArchive, ValueError, sqlite3.DatabaseError) as error:
        raise StoreError(
            f"The saved history {archive} is damaged ({error}). Move it away to start with an empty history."
        ) from error
    if shut_down_at:
        with closing(Store(folder, scratch_of=archive)) as store:
            record_shutdown(store, shut_down_at)


def _take_manifest(folder: Path, archive: Path) -> dict[str, float]:
    manifest = folder / _MANIFEST
    if not manifest.exists():
        return {}
    record = ARCHIVE.upgrade(json.loads(manifest.read_bytes()), archive)
    manifest.unlink()
    return record
