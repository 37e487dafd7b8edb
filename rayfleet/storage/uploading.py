"""Stores scanned files as a tree, and sends only what the repository lacks."""

import time
from collections.abc import Iterable, Mapping

from rayfleet.errors import Conflict, NotFound
from rayfleet.storage import packing
from rayfleet.storage.downloading import read_manifest
from rayfleet.storage.manifests import PIECE_BYTES, Entry, Manifest, Piece, check_entries, digest_of
from rayfleet.storage.packing import SMALL_BYTES, Cut
from rayfleet.storage.reading import FileChanged, OpenFile, open_source, read_cut
from rayfleet.storage.remembered import Remembered
from rayfleet.storage.repository import RENEW_SECONDS, Repository
from rayfleet.storage.scanning import Found, Scan
from rayfleet.storage.transfers import IsCancelled, OnProgress, Transfer, in_batches

__all__ = ["FileChanged", "OpenFile", "commit_tree", "describe", "upload"]

_HELD_BYTES = 48 * 2**20  # of small pieces, between hashing and packing; the rest are read again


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
    Raises FileChanged if a file has shrunk or gone. One that is rewritten in place may go unnoticed.
    """
    earlier = base if isinstance(base, Remembered) else Remembered(base or Manifest((), {}))
    transfer = Transfer(scan.size, progress, cancelled)
    if _is_as_remembered(scan, earlier, keep_times) and _is_stored(earlier.manifest, repository):
        transfer.finish()
        return earlier.manifest
    sending = _Upload(scan, repository, earlier, keep_times, open_file or open_source, transfer)
    try:
        manifest = sending.run(commit)
    except Conflict:  # some of what was sent has been collected since
        manifest = sending.run(commit)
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


def _is_as_remembered(scan: Scan, earlier: Remembered, keep_times: bool) -> bool:
    entries = earlier.manifest.entries
    return 0 < len(entries) == len(scan.found) and all(
        entry == _entry(found, entry.pieces, keep_times)
        and (found.kind != "file" or earlier.is_unchanged(found))
        for found, entry in zip(scan.found, entries, strict=True)
    )


def _is_stored(manifest: Manifest, repository: Repository) -> bool:
    """Tell whether the repository has the tree, with its pieces where this manifest has them."""
    name = repository.find(manifest.tree)
    return name is not None and name == manifest.stored_as


def _send_manifest(manifest: Manifest, repository: Repository) -> None:
    data = manifest.dump()
    name = digest_of(data)
    if repository.missing({name: len(data)}):
        repository.put(name, data)
    repository.commit(name)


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
        check_entries(_entry(found, (), keep_times) for found in scan.found)
        before = {entry.path: entry for entry in self._base.entries if entry.kind == "file"}
        self._cuts = [self._cut(found, before.get(found.path), earlier) for found in scan.found]
        self._small = [cut for cuts in self._cuts for cut in cuts if cut.size < SMALL_BYTES]
        self._large = [cut for cuts in self._cuts for cut in cuts if cut.size >= SMALL_BYTES]
        self._packed: dict[str, Piece] = {}  # by digest
        self._objects: dict[str, int] = {}  # those of the tree that the repository has
        self._held: dict[str, bytes] = {}  # by digest
        self._senders: dict[str, Cut] = {}  # by digest: of equal large pieces, the one that is sent
        self._renewed_at = time.monotonic()

    def _cut(self, found: Found, before: Entry | None, earlier: Remembered) -> list[Cut]:
        if before and before.size == found.size and earlier.is_unchanged(found):
            return packing.cut_as_before(found, before.pieces)
        # A tree without times is cut in one way only, so that the same content always has the same id.
        return packing.cut_up(found, before.pieces if before and self._keep_times else ())

    def run(self, commit: bool) -> Manifest:
        """Small pieces go last, as only then is it known whether the tree is there, in other packs."""
        is_known = all(cut.digest for cuts in self._cuts for cut in cuts)
        if is_known and (stored := self._stored_tree()):
            return stored
        self._send_large_pieces()
        self._hash_small_pieces()
        if not is_known and (stored := self._stored_tree()):
            return stored
        self._send_small_pieces()
        self._base = self._manifest()
        self._transfer.stop_if_cancelled()
        if commit:
            _send_manifest(self._base, self._repository)
        return self._base

    def _stored_tree(self) -> Manifest | None:
        tree = self._manifest().tree
        name = self._repository.find(tree)
        if name is None:
            return None
        is_base = tree == self._base.tree and name == self._base.stored_as
        return self._base if is_base else read_manifest(self._repository, tree)

    def _send_large_pieces(self) -> None:
        self._objects.clear()
        self._senders.clear()
        missing = self._announce({cut.digest: cut.size for cut in self._large if cut.digest})
        unsent = [cut for cut in self._large if not cut.digest or cut.digest in missing]
        self._transfer.advance(_size(self._large) - _size(unsent))
        batches = list(in_batches(unsent, lambda cut: cut.size, PIECE_BYTES))
        self._transfer.in_parallel(self._send_each, batches)

    def _send_each(self, cuts: list[Cut]) -> None:
        contents = {}
        for cut in cuts:
            data = self._read(cut)
            if self._senders.setdefault(cut.digest, cut) is cut:
                contents[cut.digest] = data
        self._send(contents, _size(cuts))

    def _hash_small_pieces(self) -> None:
        """Read the small pieces whose digests are not known. That counts as half of their progress."""
        unread = [cut for cut in self._small if not cut.digest]
        self._transfer.advance((_size(self._small) - _size(unread)) // 2)
        jobs = []
        size = 0
        for batch in in_batches(unread, lambda cut: cut.size, PIECE_BYTES // 4):
            size += _size(batch)
            jobs.append((batch, size <= _HELD_BYTES))
        self._transfer.in_parallel(lambda job: self._hash(*job), jobs)

    def _hash(self, cuts: list[Cut], hold: bool) -> None:
        for cut in cuts:
            data = self._read(cut)
            if hold:
                self._held[cut.digest] = data
        self._transfer.advance(_size(cuts) // 2)
        self._renew_if_due()

    def _send_small_pieces(self) -> None:
        kept = packing.worth_keeping(self._base, {cut.digest for cut in self._small})
        collected = self._announce({piece.object: self._base.objects[piece.object] for piece in kept})
        self._packed = {piece.digest: piece for piece in kept if piece.object not in collected}
        unsent = {cut.digest: cut for cut in self._small if cut.digest not in self._packed}
        self._transfer.advance((_size(self._small) - _size(unsent.values())) // 2)
        self._transfer.in_parallel(self._send_pack, list(packing.in_packs(unsent.values())))

    def _send_pack(self, cuts: list[Cut]) -> None:
        data = b"".join(self._held.pop(cut.digest, b"") or self._read(cut) for cut in cuts)
        name = digest_of(data)
        self._send({name: data}, len(data) // 2)
        offset = 0
        for cut in cuts:
            self._packed[cut.digest] = Piece(cut.digest, name, offset, cut.size)
            offset += cut.size

    def _send(self, contents: dict[str, bytes], done: int) -> None:
        missing = self._announce({name: len(data) for name, data in contents.items()})
        for name in missing:
            self._transfer.stop_if_cancelled()
            self._repository.put(name, contents[name])
            self._objects[name] = len(contents[name])
        self._transfer.advance(done, moved=sum(len(contents[name]) for name in missing))
        self._renew_if_due()

    def _announce(self, sizes: dict[str, int]) -> set[str]:
        """Give the objects that are missing, and note the others as part of the tree."""
        missing = self._repository.missing(sizes) if sizes else set()
        self._objects.update({name: size for name, size in sizes.items() if name not in missing})
        return missing

    def _renew_if_due(self) -> None:
        """Name again what has been sent, which nothing else keeps from being collected."""
        now = time.monotonic()
        if now - self._renewed_at >= RENEW_SECONDS:
            self._renewed_at = now
            self._repository.missing(dict(self._objects))

    def _read(self, cut: Cut) -> bytes:
        return read_cut(cut, self._open_file)

    def _manifest(self) -> Manifest:
        entries = (
            _entry(found, tuple(map(self._piece, cuts)), self._keep_times)
            for found, cuts in zip(self._scan.found, self._cuts, strict=True)
        )
        return Manifest(tuple(entries), dict(self._objects))

    def _piece(self, cut: Cut) -> Piece:
        return self._packed.get(cut.digest) or Piece(cut.digest, cut.digest, 0, cut.size)


def _entry(found: Found, pieces: tuple[Piece, ...], keep_times: bool) -> Entry:
    modified_ns = found.modified_ns if keep_times else 0
    return Entry(found.path, found.kind, found.mode, modified_ns, found.target, pieces)


def _size(cuts: Iterable[Cut]) -> int:
    return sum(cut.size for cut in cuts)
