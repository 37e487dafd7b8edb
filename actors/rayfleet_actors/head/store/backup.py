"""Saves what the head keeps as one archive, so that it outlasts the head, and unpacks it on the next."""

import hashlib
import json
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from backports import tarfile  # the tarfile of Python 3.11.2, which Debian 12 has, lacks filters

from rayfleet.errors import NewerFormat, StoreError
from rayfleet.protocol.notices import NOTE
from rayfleet.storage.files import private_folder
from rayfleet_actors.head.store import packing, upgrade
from rayfleet_actors.head.store.database import HEAD_FOLDER, SEAL_FILE, STORE_FILE, Store
from rayfleet_actors.head.store.environments import doubt_cached_objects_in
from rayfleet_actors.head.store.packing import ARCHIVE, JOURNAL_FILE, MANIFEST
from rayfleet_actors.head.store.shutdown import record_shutdown

RESTORE_FILE = "restore.tar"  # where the first release's `up` puts an archive

_JUST_RECEIVED = ".received"  # in a head's folder that no scheduler has served yet
_COPY_IS_GONE = (
    "The backup's tokens were dropped: its cluster had a copy in a bucket, in which one may have been "
    "revoked since, and that copy is not there. Make them again with `rayfleet token create`."
)
# Every head that keeps a copy adds to the store's list of epochs.
_UNFORGOTTEN_EPOCHS = """
    SELECT key, value FROM shelves WHERE shelf = 'copy' AND key = 'epochs'
    EXCEPT SELECT key, value FROM shelves WHERE shelf = 'lost copy'
"""
_UNPACKING = "unpacking"
_STORE_MEMBERS = (MANIFEST, STORE_FILE, JOURNAL_FILE)
_BUFFER_BYTES = 2**20
_END_BYTES = 2 * tarfile.BLOCKSIZE


class Received(NamedTuple):
    saved_at: float
    dropped_tokens: int


def save(head: Path, archive: Path, final: bool) -> None:
    """Seal the store against writes, and pack the head's folder into a file."""
    archive.touch(mode=0o600)
    try:
        with packing.sealed(head), archive.open("wb") as file:
            packing.pack(head, list(packing.contents(head)), file, time.time(), final=final)
    except BaseException:
        if archive.is_file():
            archive.unlink()  # it may have filled the disk
        raise


def restore(state: Path, *, copy_found: bool = False) -> None:
    """Make the head's folder ready for its scheduler. A head that has a store keeps its own.

    `copy_found` says that the bucket has a copy, which replaces a backup that is older.
    """
    head = state / HEAD_FOLDER
    archive = state / RESTORE_FILE
    if archive.exists() and not (head / STORE_FILE).exists():
        with archive.open("rb") as file:
            receive(state, file, archive)
    archive.unlink(missing_ok=True)
    if (head / _JUST_RECEIVED).exists():
        if not copy_found and _do_without_the_copy(head):
            print(f"{NOTE}{_COPY_IS_GONE}")
        (head / _JUST_RECEIVED).unlink()
    unseal(head)


def unseal(head: Path) -> None:
    (head / SEAL_FILE).unlink(missing_ok=True)


def receive(
    state: Path,
    stream: IO[bytes],
    shown_as: Path,
    *,
    digest: str | None = None,
    final: bool = False,
    keep_tokens: bool = True,
) -> Received:
    """Unpack an archive as it arrives, and make it the head's folder.

    An archive that is damaged, or of a newer format, is refused before anything is deleted. With `final`,
    nothing in it runs again, even if it was saved for a head that was to take over.
    """
    scratch = state / _UNPACKING
    shutil.rmtree(scratch, ignore_errors=True)  # of a try that was killed
    try:
        with damage_named(shown_as):
            saved_at = _unpack(stream, private_folder(scratch), digest)
        _settle(scratch, shown_as, saved_at if final else None)
        with damage_named(shown_as):
            doubt_cached_objects_in(scratch / STORE_FILE)
            dropped = 0 if keep_tokens else _drop_tokens(scratch)
        (scratch / _JUST_RECEIVED).touch()
        shutil.rmtree(state / HEAD_FOLDER, ignore_errors=True)
        scratch.rename(state / HEAD_FOLDER)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return Received(saved_at, dropped)


class _Tallied:
    """A stream that counts and digests what is read from it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.size = 0
        self.content = hashlib.sha256()
        self._stream = stream

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.size += len(data)
        self.content.update(data)
        return data


def _unpack(stream: IO[bytes], folder: Path, digest: str | None) -> float:
    """Unpack a whole archive, and return when it was saved."""
    tallied = _Tallied(stream)
    with tarfile.open(fileobj=tallied, mode="r|", copybufsize=_BUFFER_BYTES) as tar:
        saved_at = _saved_at(tar)
        tar.extractall(folder, filter=_as_our_own)
        end = tar.offset + _END_BYTES
    while tallied.read(_BUFFER_BYTES):
        pass
    if tallied.size < end:  # tarfile takes a cut between two members for the end
        raise ValueError("it is cut short")
    if digest and digest != tallied.content.hexdigest():
        raise ValueError("it has changed since it was saved")
    return saved_at


def _as_our_own(member: Any, folder: str) -> Any:
    """Keep a member inside the folder, and leave out its owner. The first release kept links as links."""
    return tarfile.tar_filter(member, folder).replace(uid=None, gid=None, uname=None, gname=None, deep=False)


def _saved_at(tar: Any) -> float:
    if tar.firstmember is None:
        raise ValueError("it is empty")
    return float(tar.firstmember.mtime)


def _drop_tokens(head: Path) -> int:
    """Remove every token from a store of any format, and return how many there were."""
    with closing(upgrade.connect(head / STORE_FILE)) as db:
        return db.execute("DELETE FROM shelves WHERE shelf = 'tokens'").rowcount


def _do_without_the_copy(head: Path) -> int:
    """Drop the tokens of a store that has had a copy since this was last done, and return their number."""
    with closing(upgrade.connect(head / STORE_FILE)) as db:
        if not db.execute(_UNFORGOTTEN_EPOCHS).fetchone():
            return 0
        dropped = _drop_tokens(head)
        db.execute(f"REPLACE INTO shelves SELECT 'lost copy', key, value FROM ({_UNFORGOTTEN_EPOCHS})")
    return dropped


def saved_at(archive: Path) -> float:
    with damage_named(archive), tarfile.open(archive, "r:") as tar:
        return _saved_at(tar)


@contextmanager
def open_store(archive: Path, *, final: bool = False) -> Iterator[Store]:
    """Open a scratch copy of an archive's store. Only that copy is migrated."""
    with tempfile.TemporaryDirectory() as scratch:
        with damage_named(archive), tarfile.open(archive, "r:") as tar:
            shut_down_at = _saved_at(tar) if final else None
            tar.extractall(scratch, _store_members(tar), filter="data")
        _settle(Path(scratch), archive, shut_down_at)
        with closing(Store(Path(scratch), scratch_of=archive)) as store:
            yield store


def _store_members(tar: Any) -> Iterator[Any]:
    """Give the members that are the store, without reading on through the many that follow them."""
    store_was_seen = False
    for member in tar:
        if member.name in _STORE_MEMBERS:
            store_was_seen |= member.name == STORE_FILE
            yield member
        elif store_was_seen:
            return


def _settle(folder: Path, archive: Path, shut_down_at: float | None) -> None:
    """Check that this release knows an unpacked archive's formats, and record its shutdown if it had one."""
    with damage_named(archive):
        shut_down_at = _take_manifest(folder, archive).get("unrecorded_shutdown_at") or shut_down_at
        if not (folder / STORE_FILE).exists():
            raise ValueError(f"it has no {STORE_FILE}")
        with closing(upgrade.connect(folder / STORE_FILE)) as db:
            upgrade.known_format(db, archive)
    if shut_down_at:
        with closing(Store(folder, scratch_of=archive)) as store:
            record_shutdown(store, shut_down_at)


def _take_manifest(folder: Path, archive: Path) -> dict[str, float]:
    manifest = folder / MANIFEST
    if not manifest.exists():
        return {}
    record = ARCHIVE.upgrade(json.loads(manifest.read_bytes()), archive)
    manifest.unlink()
    return record


@contextmanager
def damage_named(archive: Path) -> Iterator[None]:
    try:
        yield
    except NewerFormat:
        raise
    except (tarfile.TarError, EOFError, ValueError, sqlite3.DatabaseError) as error:
        raise StoreError(
            f"The saved history {archive} is damaged ({error}). Move it away to start with an empty history."
        ) from error
