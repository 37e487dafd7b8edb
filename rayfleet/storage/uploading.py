"""Stores scanned files as a tree, and sends only what the repository lacks."""

import os
import stat
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import BinaryIO

from rayfleet.errors import Conflict, FleetError, NotFound
from rayfleet.storage import packing
from rayfleet.storage.downloading import read_manifest
from rayfleet.storage.manifests import PIECE_BYTES, Entry, Manifest, Piece, check_entries, digest_of
from rayfleet.storage.packing import SMALL_BYTES, Cut
from rayfleet.storage.remembered import Remembered
from rayfleet.storage.repository import Repository
from rayfleet.storage.scanning import Found, Scan
from rayfleet.storage.transfers import IsCancelled, OnProgress, Transfer, in_batches

# Called once for each piece, from any thread. The file is read with `pread`, so threads may share one.
OpenFile = Callable[[Found], AbstractContextManager[BinaryIO]]

_HELD_BYTES = 48 * 2**20  # of small pieces, between hashing and packing; the rest are read again


class FileChanged(FleetError):
    """A file shrank, vanished or was rewritten between the scan and the end of its upload."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.source = source

    def __str__(self) -> str:
        return f"{self.source} changed while it was being sent. Try again when nothing writes to it."


def upload(
    scan: Scan,
    repository: Repository,
    *,
    base: Manifest | Remembered | None = None,
    keep_times: bool = False,
    commit: bool = True,
    open_file: OpenFile | None = None,
    progress: OnProgress | None = None,
    cancelled: IsCancelled | None = None,
) -> Manifest:
    """Send a scan's files, each to the size that it had then. Without `commit`, `commit_tree` must follow.

    Pieces of the `base` are not sent again, and files that it remembers as unchanged are not read.
    """
    earlier = base if isinstance(base, Remembered) else Remembered(base or Manifest((), {}))
    transfer = Transfer(scan.size, progress, cancelled)
    sending = _Upload(scan, repository, earlier, keep_times, open_file or _open_source, transfer)
    manifest = sending.stored_tree()
    if manifest is None:
        sending.send_large_pieces()
        sending.hash_small_pieces()
        manifest = sending.stored_tree()
    if manifest is None:
        manifest = sending.send_small_pieces()
        transfer.stop_if_cancelled()
        if commit:
            _send_manifest(manifest, repository)
    transfer.finish()
    return manifest


def describe(
    scan: Scan,
    *,
    base: Manifest | Remembered | None = None,
    progress: OnProgress | None = None,
    cancelled: IsCancelled | None = None,
) -> Manifest:
    """Give the manifest that an upload would make, and send nothing. It can be that upload's base."""
    return upload(scan, _Discarding(), base=base, commit=False, progress=progress, cancelled=cancelled)


def commit_tree(manifest: Manifest, repository: Repository) -> None:
    """Make a tree of what was uploaded. After a Conflict, upload again: some of it has been collected."""
    if repository.find(manifest.tree) is None:
        _send_manifest(manifest, repository)


def _send_manifest(manifest: Manifest, repository: Repository) -> None:
    data = manifest.dump()
    name = digest_of(data)
    if repository.missing({name: len(data)}):
        repository.put(name, data)
    try:
        repository.commit(name)
    except Conflict:
        # A long upload can outlast the wait that its first objects were given. Announcing renews it.
        if repository.missing(manifest.objects):
            raise
        repository.commit(name)


def _open_source(file: Found) -> BinaryIO:
    # It may have been swapped since the scan, for a link, or for a pipe that would block for ever.
    descriptor = os.open(file.source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FileChanged(file.source)
    return open(descriptor, "rb", buffering=0)


class _Discarding:
    """A repository that wants no object, and has no tree."""

    def find(self, tree: str) -> None:
        return None

    def get(self, object: str, offset: int = 0, size: int | None = None) -> bytes:
        raise NotFound(f"There is no object {object}.")

    def missing(self, sizes: Mapping[str, int]) -> set[str]:
        return set()

    def put(self, object: str, data: bytes) -> None:
        pass

    def commit(self, manifest: str) -> None:
        pass


class _Upload:
    def __init__(
        self,
        scan: Scan,
        repository: Repository,
        earlier: Remembered,
        keep_times: bool,
        open_file: OpenFile,
        transfer: Transfer,
    ) -> None:
        self._scan = scan
        self._repository = repository
        self._base = earlier.manifest
        self._keep_times = keep_times
        self._open_file = open_file
        self._transfer = transfer
        check_entries(self._entry(found, ()) for found in scan.found)
        before = {entry.path: entry for entry in self._base.entries if entry.kind == "file"}
        self._cuts = [self._cut(found, before.get(found.path), earlier) for found in scan.found]
        self._small = [cut for cuts in self._cuts for cut in cuts if cut.size < SMALL_BYTES]
        self._large = [cut for cuts in self._cuts for cut in cuts if cut.size >= SMALL_BYTES]
        self._packed: dict[str, Piece] = {}  # by digest
        self._objects: dict[str, int] = {}
        self._held: dict[str, bytes] = {}  # by digest
        self._senders: dict[str, Cut] = {}  # by digest: of equal large pieces, the one that is sent
        self._has_looked = False

    def _cut(self, found: Found, before: Entry | None, earlier: Remembered) -> list[Cut]:
        if before and before.size == found.size and earlier.is_unchanged(found):
            return packing.cut_as_before(found, before.pieces)
        # A tree without times is cut in one way only, so that the same content always has the same id.
        return packing.cut_up(found, before.pieces if before and self._keep_times else ())

    def stored_tree(self) -> Manifest | None:
        """Give the tree if the repository has it. That can be asked once every piece has its digest."""
        if self._has_looked or not all(cut.digest for cuts in self._cuts for cut in cuts):
            return None
        self._has_looked = True
        tree = self._manifest().tree
        if self._repository.find(tree) is None:
            return None
        return self._base if tree == self._base.tree else read_manifest(self._repository, tree)

    def send_large_pieces(self) -> None:
        known = {cut.digest: cut.size for cut in self._large if cut.digest}
        missing = self._repository.missing(known) if known else set()
        unsent = [cut for cut in self._large if not cut.digest or cut.digest in missing]
        self._transfer.advance(_size(self._large) - _size(unsent))
        batches = list(in_batches(unsent, lambda cut: cut.size, PIECE_BYTES))
        self._transfer.in_parallel(self._send_each, batches)
        self._objects.update((cut.digest, cut.size) for cut in self._large)

    def _send_each(self, cuts: list[Cut]) -> None:
        contents = {}
        for cut in cuts:
            data = self._read(cut)
            if self._senders.setdefault(cut.digest, cut) is cut:
                contents[cut.digest] = data
        self._send(contents, _size(cuts))

    def hash_small_pieces(self) -> None:
        unread = [cut for cut in self._small if not cut.digest]
        batches = list(in_batches(unread, lambda cut: cut.size, PIECE_BYTES // 4))
        jobs = []
        size = 0
        for batch in batches:
            size += _size(batch)
            jobs.append((batch, size <= _HELD_BYTES))
        self._transfer.in_parallel(lambda job: self._hash(*job), jobs)

    def _hash(self, cuts: list[Cut], hold: bool) -> None:
        for cut in cuts:
            data = self._read(cut)
            if hold:
                self._held[cut.digest] = data

    def send_small_pieces(self) -> Manifest:
        kept = packing.worth_keeping(self._base, {cut.digest for cut in self._small})
        packs = {piece.object: self._base.objects[piece.object] for piece in kept}
        collected = self._repository.missing(packs) if packs else set()
        self._objects.update((name, size) for name, size in packs.items() if name not in collected)
        self._packed.update((piece.digest, piece) for piece in kept if piece.object not in collected)
        unsent = {cut.digest: cut for cut in self._small if cut.digest not in self._packed}
        self._transfer.advance(_size(self._small) - _size(list(unsent.values())))
        self._transfer.in_parallel(self._send_pack, list(packing.in_packs(unsent.values())))
        return self._manifest()

    def _send_pack(self, cuts: list[Cut]) -> None:
        data = b"".join(self._held.pop(cut.digest, b"") or self._read(cut) for cut in cuts)
        name = digest_of(data)
        self._send({name: data}, len(data))
        self._objects[name] = len(data)
        offset = 0
        for cut in cuts:
            self._packed[cut.digest] = Piece(cut.digest, name, offset, cut.size)
            offset += cut.size

    def _send(self, contents: dict[str, bytes], done: int) -> None:
        sizes = {name: len(data) for name, data in contents.items()}
        missing = self._repository.missing(sizes) if sizes else set()
        for name in missing:
            self._transfer.stop_if_cancelled()
            self._repository.put(name, contents[name])
        self._transfer.advance(done, moved=sum(sizes[name] for name in missing))

    def _read(self, cut: Cut) -> bytes:
        """Read a piece, and note its digest, which must be the one that it had if it was read before."""
        source = cut.file.source
        try:
            with self._open_file(cut.file) as file:
                data = os.pread(file.fileno(), cut.size, cut.start)
                while len(data) < cut.size and (
                    more := os.pread(file.fileno(), cut.size - len(data), cut.start + len(data))
                ):
                    data += more
        except OSError as error:
            if os.path.islink(source) or not os.path.isfile(source) or isinstance(error, FileNotFoundError):
                raise FileChanged(source) from None
            raise FleetError(f"Cannot read {source}: {error.strerror}.") from None
        digest = digest_of(data)
        if len(data) < cut.size or cut.digest not in ("", digest):
            raise FileChanged(source)
        cut.digest = digest
        return data

    def _manifest(self) -> Manifest:
        entries = (
            self._entry(found, tuple(map(self._piece, cuts)))
            for found, cuts in zip(self._scan.found, self._cuts, strict=True)
        )
        return Manifest(tuple(entries), dict(self._objects))

    def _piece(self, cut: Cut) -> Piece:
        return self._packed.get(cut.digest) or Piece(cut.digest, cut.digest, 0, cut.size)

    def _entry(self, found: Found, pieces: tuple[Piece, ...]) -> Entry:
        modified_ns = found.modified_ns if self._keep_times else 0
        return Entry(found.path, found.kind, found.mode, modified_ns, found.target, pieces)


def _size(cuts: list[Cut]) -> int:
    return sum(cut.size for cut in cuts)
