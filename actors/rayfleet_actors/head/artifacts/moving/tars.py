"""Turns a tar of the first release into a snapshot's objects and manifest. It blocks."""

import hashlib
import io
import tarfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from rayfleet.errors import FleetError, InvalidInput, Unavailable
from rayfleet.storage.manifests import PIECE_BYTES, Entry, Manifest, Piece
from rayfleet.storage.ranges import RangeFile
from rayfleet.storage.snapshots import OUTPUT_DIR
from rayfleet_actors.head.artifacts.layout import OldOutputs, object_name
from rayfleet_actors.head.artifacts.storeroom import Storeroom

_READ_BYTES = 4 * 2**20


def import_tar(storeroom: Storeroom, tar: OldOutputs, cancelled: threading.Event) -> str:
    """Store the tar's files and their manifest, and name that. The tar stays."""
    with io.BufferedReader(_open_tar(storeroom, tar, cancelled), _READ_BYTES) as file:
        in_place = storeroom.is_on_disk and tar.suffix == "tar"
        if storeroom.is_on_disk and not in_place:
            storeroom.check_room(tar.size)
        packs = _InPlace(storeroom, tar, file) if in_place else _Packs(storeroom)
        try:
            drafts = list(_entries(file, packs))
        except tarfile.TarError as error:
            raise InvalidInput(f"The outputs of {tar.action} are not a whole tar ({error}).") from None
        packs.finish()
    entries = [entry._replace(pieces=tuple(part.piece() for part in parts)) for entry, parts in drafts]
    sizes = {part.pack.name: part.pack.size for _, parts in drafts for part in parts}
    data = Manifest(tuple(entries), sizes).dump()
    name = hashlib.sha256(data).hexdigest()
    storeroom.objects.write(object_name(name), data)
    return name


@dataclass
class _Pack:
    """An object whose name is known only once it is full."""

    name: str = ""
    size: int = 0


@dataclass(frozen=True)
class _Part:
    digest: str
    pack: _Pack
    offset: int
    size: int

    def piece(self) -> Piece:
        return Piece(self.digest, self.pack.name, self.offset, self.size)


class _Packs:
    """Copies the pieces into new objects."""

    def __init__(self, storeroom: Storeroom) -> None:
        self._storeroom = storeroom
        self._pack = _Pack()
        self._contents: list[bytes] = []

    def place(self, data: bytes, offset_in_tar: int) -> tuple[_Pack, int]:
        if self._pack.size + len(data) > PIECE_BYTES:
            self.finish()
        offset = self._pack.size
        self._pack.size += len(data)
        self._contents.append(data)
        return self._pack, offset

    def finish(self) -> None:
        if data := b"".join(self._contents):
            self._pack.name = hashlib.sha256(data).hexdigest()
            self._storeroom.objects.write(object_name(self._pack.name), data)
        self._pack = _Pack()
        self._contents = []


class _InPlace:
    """Makes the tar itself the one object, so that even a full disk has room for it."""

    def __init__(self, storeroom: Storeroom, tar: OldOutputs, file: "io.BufferedReader[RangeFile]") -> None:
        self._storeroom = storeroom
        self._path = storeroom.head / tar.origin
        self._file = file
        self._pack = _Pack(size=tar.size)
        self._is_used = False

    def place(self, data: bytes, offset_in_tar: int) -> tuple[_Pack, int]:
        self._is_used = True
        return self._pack, offset_in_tar

    def finish(self) -> None:
        if self._is_used:
            self._file.seek(0)
            self._pack.name = hashlib.file_digest(self._file, "sha256").hexdigest()
            self._storeroom.take_in(self._pack.name, self._path)


def _entries(file: IO[bytes], packs: _Packs | _InPlace) -> Iterator[tuple[Entry, list[_Part]]]:
    yield Entry(OUTPUT_DIR, "folder", 0o755), []
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            entry = Entry(
                f"{OUTPUT_DIR}/{member.name}", "file", member.mode & 0o777, int(member.mtime * 10**9)
            )
            if member.isdir():
                yield entry._replace(kind="folder"), []
            elif member.issym():
                yield entry._replace(kind="link", target=member.linkname), []
            elif member.isreg():
                yield entry, list(_parts(file, member, packs))
            else:
                raise tarfile.TarError(f"{member.name!r} is no file, folder or link")
        # tarfile takes a damaged header for the end, and the rest would then be lost with the tar.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.TarError(f"it is damaged at byte {archive.offset}")


def _parts(file: IO[bytes], member: tarfile.TarInfo, packs: _Packs | _InPlace) -> Iterator[_Part]:
    file.seek(member.offset_data)
    for start in range(0, member.size, PIECE_BYTES):
        size = min(PIECE_BYTES, member.size - start)
        data = file.read(size)
        if len(data) < size:
            raise tarfile.TarError(f"it ends within {member.name!r}")
        pack, offset = packs.place(data, member.offset_data + start)
        yield _Part(hashlib.sha256(data).hexdigest(), pack, offset, size)


def _open_tar(storeroom: Storeroom, tar: OldOutputs, cancelled: threading.Event) -> RangeFile:
    """Open the tar, whether it is on the head or in a bucket."""

    def read(offset: int, size: int) -> bytes:
        if cancelled.is_set():
            raise Unavailable("The head is shutting down.")
        data = storeroom.read(tar.tree, tar.origin, offset, size)
        if not data:
            raise FleetError(f"The outputs of {tar.action} are shorter than when they were saved.")
        return data

    return RangeFile(read, tar.size)
