"""Packs the head's folder into a tar as it is read, so that saving it takes no room on the head."""

import json
import os
import sqlite3
import stat
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple

from rayfleet.errors import StoreError
from rayfleet.storage.versions import Format
from rayfleet_actors.head.store import upgrade
from rayfleet_actors.head.store.database import SEAL_FILE, STORE_FILE
from rayfleet_actors.head.store.environments import cached_objects_in

ARCHIVE = Format("saved history")
# The first release wrote no manifest. It unpacks ours, and for the dot leaves it out of its next archive.
MANIFEST = ".archive.json"
JOURNAL_FILE = f"{STORE_FILE}-wal"

_DRAFTS = "drafts"
_BUFFER_BYTES = 2**20
_ENTRY_BYTES = 1024  # a header and the padding, about


class Packed(NamedTuple):
    name: str  # in the archive
    size: int
    is_folder: bool = False


@contextmanager
def sealed(head: Path) -> Iterator[None]:
    """Seal the store against writes. It stays sealed unless the block fails."""
    seal = head / SEAL_FILE
    seal.touch()
    ours = seal.stat().st_mtime_ns

    def is_ours() -> bool:
        """A backup whose connection hung may wake when a later one has begun."""
        return seal.exists() and seal.stat().st_mtime_ns == ours

    try:
        yield
        if not is_ours():
            raise StoreError("Another `up` or `down` came in between. Try again once it has finished.")
    except BaseException:
        if is_ours():
            seal.unlink()
        raise


def contents(head: Path) -> Iterator[Packed]:
    """List all but the store, its journal, its seal, its copies of older formats, drafts and environments."""
    cached = cached_objects_in(head / STORE_FILE)
    above = frozenset([head.resolve()])
    for name in sorted(os.listdir(head)):
        if not name.startswith((STORE_FILE, ".")):
            yield from (each for each in _walk(head, name, above) if Path(each.name).name not in cached)


def _walk(head: Path, name: str, above: frozenset[Path]) -> Iterator[Packed]:
    """List a file or a folder. Links are followed, as an operator may have moved a folder to another disk."""
    path = head / name
    with suppress(FileNotFoundError):
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            yield Packed(name, status.st_size)
        elif stat.S_ISDIR(status.st_mode) and (real := path.resolve()) not in above:
            yield Packed(name, 0, is_folder=True)
            is_of_drafts = path.name.lstrip(".") == _DRAFTS and not name.startswith("logs/")
            for inner in () if is_of_drafts else sorted(os.listdir(path)):
                yield from _walk(head, f"{name}/{inner}", above | {real})


def size_of(head: Path, entries: list[Packed]) -> int:
    """Estimate the size of the archive of the store and these entries."""
    stores = [file.stat().st_size for file in (head / STORE_FILE, head / JOURNAL_FILE) if file.exists()]
    sizes = [*stores, *(entry.size for entry in entries)]
    return sum(sizes) + _ENTRY_BYTES * len(sizes) + tarfile.RECORDSIZE


def pack(head: Path, entries: list[Packed], out: IO[bytes], saved_at: float, *, final: bool) -> None:
    """Write the archive of a sealed head. Its first member has the time `saved_at`, in every release.

    With `final` the cluster is going away, and whoever opens the archive records what is live as stopped.
    """
    manifest = json.dumps(ARCHIVE.stamp({"unrecorded_shutdown_at": saved_at} if final else {})).encode()
    with tarfile.open(fileobj=out, mode="w|", bufsize=_BUFFER_BYTES) as tar:
        tar.copybufsize = _BUFFER_BYTES  # type: ignore[attr-defined]
        tar.addfile(_member(MANIFEST, len(manifest), saved_at), BytesIO(manifest))
        _add_store(tar, head)
        for entry in entries:
            if entry.is_folder:
                tar.addfile(_folder(entry.name, int(saved_at)))
                continue
            # A file that has gone since it was listed is one that the sealed store no longer named.
            with suppress(FileNotFoundError), (head / entry.name).open("rb") as file:
                _add_file(tar, entry.name, file)


def _add_store(tar: tarfile.TarFile, head: Path) -> None:
    """Add the store's own files, since a tidy copy would take room. Even a damaged store is saved so."""
    with ExitStack() as opened:
        # Closing any descriptor of the store drops SQLite's locks, so this one outlasts the connection.
        store = opened.enter_context((head / STORE_FILE).open("rb"))
        _hold_still(opened.enter_context(closing(upgrade.connect(head / STORE_FILE))))
        _add_file(tar, STORE_FILE, store)
        with suppress(FileNotFoundError), (head / JOURNAL_FILE).open("rb") as journal:
            if os.fstat(journal.fileno()).st_size:
                _add_file(tar, JOURNAL_FILE, journal)


def _hold_still(db: sqlite3.Connection) -> None:
    """Wait out a transaction that began before the seal, and keep the journal from being reset."""
    try:
        db.execute("BEGIN IMMEDIATE")
        db.execute("ROLLBACK")
        db.execute("BEGIN")
        db.execute("SELECT count(*) FROM sqlite_master").fetchall()
    except sqlite3.Error as error:
        # Any other error, such as damage or a full disk, keeps the scheduler from writing too.
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            raise StoreError("Something keeps the head's store locked. End it, and try again.") from error


def _add_file(tar: tarfile.TarFile, name: str, file: IO[bytes]) -> None:
    status = os.fstat(file.fileno())
    tar.addfile(_member(name, status.st_size, int(status.st_mtime)), file)
    tar.members.clear()  # type: ignore[attr-defined]  # or it would remember every file


def _member(name: str, size: int, modified_at: float) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size = size
    member.mtime = modified_at
    member.mode = 0o600
    return member


def _folder(name: str, modified_at: float) -> tarfile.TarInfo:
    member = _member(name, 0, modified_at)
    member.type = tarfile.DIRTYPE
    member.mode = 0o700
    return member
