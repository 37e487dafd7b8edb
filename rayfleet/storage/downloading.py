"""Puts a stored tree on this machine, and fetches only what is not here already."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rayfleet.errors import FleetError, NotFound
from rayfleet.storage.destination import Destination, path_in, read_piece
from rayfleet.storage.links import outer_links
from rayfleet.storage.manifests import PIECE_BYTES, Entry, Manifest, Piece, check_entries, digest_of
from rayfleet.storage.repository import Expecting, Source
from rayfleet.storage.transfers import IsCancelled, OnProgress, Transfer, in_batches

_MOST_GAP_BYTES = 128 * 2**10  # between two pieces of a pack that are still fetched as one range


class Damaged(FleetError):
    """Stored bytes are not those that their digest stands for."""


@dataclass(frozen=True)
class Downloaded:
    moved: int  # bytes that were fetched
    left_out: list[str]  # the paths of links that would have left the folder


def read_manifest(source: Source, tree: str) -> Manifest:
    """Fetch a tree's manifest. Raises NotFound if there is no such tree."""
    name = source.find(tree)
    if name is None:
        raise NotFound(f"The stored files {tree[:80]} are not there. They may have been removed.")
    data = source.get(name)
    if digest_of(data) != name:
        raise Damaged(f"The list of the stored files {tree[:80]} is damaged. Check the fleet's storage.")
    return Manifest.load(data)


def download(
    manifest: Manifest,
    source: Source,
    target: Path,
    *,
    reuse: Iterable[tuple[Manifest, Path]] = (),
    read_only: bool = False,
    keep_times: bool = False,
    keep_outer_links: bool = False,
    progress: OnProgress | None = None,
    cancelled: IsCancelled | None = None,
) -> Downloaded:
    """Fill a folder with a tree, or write a tree that is a single file. Raises OSError if the disk refuses.

    Files and links in the way are replaced, and all else in the folder stays, as does its own mode. `reuse`
    names other trees on this machine, whose files are copied, or hard-linked if both are `read_only`.
    """
    check_entries(manifest.entries)
    (target.parent if manifest.is_single_file else target).mkdir(parents=True, exist_ok=True)
    destination = Destination(target, manifest.entries, read_only, keep_times)
    transfer = Transfer(sum(entry.size for entry in manifest.entries), progress, cancelled)
    folders = [entry for entry in manifest.entries if entry.kind == "folder"]
    for folder in folders:
        destination.make_folder(folder)
    _Files(manifest, source, destination, reuse, transfer).fill()
    left_out = set() if keep_outer_links else outer_links(manifest.entries)
    for entry in manifest.entries:
        if entry.kind == "link" and entry.path not in left_out:
            destination.make_link(entry)
    for folder in reversed(folders):
        destination.set_attributes(folder, destination.path_of(folder))
    transfer.finish()
    return Downloaded(transfer.progress.moved, sorted(left_out))


class _Part(NamedTuple):
    """A piece, and its place in a file."""

    entry: Entry
    start: int
    piece: Piece


@dataclass
class _Range:
    object: str
    start: int
    end: int
    parts: list[_Part] = field(default_factory=list)


class _Files:
    def __init__(
        self,
        manifest: Manifest,
        source: Source,
        destination: Destination,
        reuse: Iterable[tuple[Manifest, Path]],
        transfer: Transfer,
    ) -> None:
        self._manifest = manifest
        self._source = source
        self._destination = destination
        self._transfer = transfer
        self._wanted: list[_Part] = []
        self._parts_left: dict[str, int] = {}  # by path, of the files that have several
        self._lock = threading.Lock()
        self._local_files: dict[tuple[str, ...], str] = {}  # by digests
        self._local_pieces: dict[str, tuple[str, int]] = {}  # by digest: a file, and where in it
        self._index(reuse)

    def _index(self, trees: Iterable[tuple[Manifest, Path]]) -> None:
        needed = {piece.digest for entry in self._manifest.entries for piece in entry.pieces}
        for manifest, top in trees:
            for entry in manifest.entries:
                for part in _parts(entry):
                    if part.piece.digest in needed:
                        self._local_pieces.setdefault(part.piece.digest, (path_in(top, entry), part.start))
                if entry.pieces and entry.pieces[0].digest in needed:
                    self._local_files.setdefault(_digests(entry), path_in(top, entry))

    def fill(self) -> None:
        files = (entry for entry in self._manifest.entries if entry.kind == "file")
        batches = list(in_batches(files, lambda entry: entry.size, PIECE_BYTES))
        self._transfer.in_parallel(self._take_what_is_here, batches)
        ranges = _ranges(self._wanted)
        if isinstance(self._source, Expecting):
            self._source.expect(list(dict.fromkeys(span.object for span in ranges)))
        self._transfer.in_parallel(self._fetch, ranges)

    def _take_what_is_here(self, entries: list[Entry]) -> None:
        for entry in entries:
            if self._is_in_place(entry):
                self._transfer.advance(entry.size)
            elif not entry.pieces:
                self._destination.write_whole(entry, b"")
            else:
                self._begin(entry)

    def _is_in_place(self, entry: Entry) -> bool:
        """Tell whether a file is right as it is, or has been made so by a hard link."""
        path = self._destination.path_of(entry)
        status = self._destination.present(entry)
        if status is None:
            other = self._local_files.get(_digests(entry))
            return other is not None and self._destination.share(entry, other)
        if status.st_size != entry.size or not all(self._read(path, part) for part in _parts(entry)):
            return False
        if self._destination.has_attributes(entry, status):
            return True
        if status.st_nlink > 1:  # its other names may be outside the target, and must not change
            return False
        self._destination.set_attributes(entry, path)
        return True

    def _begin(self, entry: Entry) -> None:
        """Take a file's pieces from this machine where that is possible, and note the others as wanted."""
        has_draft = False
        if len(entry.pieces) > 1:
            self._parts_left[entry.path] = len(entry.pieces)
            has_draft = self._destination.resume_draft(entry)
        for part in _parts(entry):
            if has_draft and self._read(self._destination.draft_of(entry), part):
                self._count(entry)
            elif data := self._read(self._destination.path_of(entry), part) or self._read_elsewhere(part):
                self._write(part, data)
            else:
                self._wanted.append(part)
                continue
            self._transfer.advance(part.piece.size)

    def _read(self, path: str, part: _Part) -> bytes | None:
        self._transfer.stop_if_cancelled()
        return read_piece(path, part.start, part.piece)

    def _read_elsewhere(self, part: _Part) -> bytes | None:
        place = self._local_pieces.get(part.piece.digest)
        return read_piece(*place, part.piece) if place else None

    def _fetch(self, span: _Range) -> None:
        fetched = memoryview(self._source.get(span.object, span.start, span.end - span.start))
        checked = None
        for part in span.parts:
            self._transfer.stop_if_cancelled()
            piece = part.piece
            data = fetched[piece.offset - span.start :][: piece.size]
            if piece != checked and (len(data) != piece.size or digest_of(data) != piece.digest):
                raise Damaged(
                    f"The stored copy of {part.entry.path!r} is damaged: the object {span.object} has "
                    "other bytes than were sent. Check the fleet's storage."
                )
            checked = piece
            self._write(part, data)
        self._transfer.advance(sum(part.piece.size for part in span.parts), moved=len(fetched))

    def _write(self, part: _Part, data: bytes | memoryview) -> None:
        if len(part.entry.pieces) == 1:
            self._destination.write_whole(part.entry, data)
        else:
            self._destination.write_part(part.entry, part.start, data)
            self._count(part.entry)

    def _count(self, entry: Entry) -> None:
        """Note that one more piece is in a file's draft. The last one gives the file its name."""
        with self._lock:
            self._parts_left[entry.path] -= 1
            is_whole = self._parts_left[entry.path] == 0
        if is_whole:
            self._destination.publish(entry, self._destination.draft_of(entry))


def _parts(entry: Entry) -> Iterator[_Part]:
    start = 0
    for piece in entry.pieces:
        yield _Part(entry, start, piece)
        start += piece.size


def _digests(entry: Entry) -> tuple[str, ...]:
    return tuple(piece.digest for piece in entry.pieces)


def _ranges(parts: list[_Part]) -> list[_Range]:
    """Join pieces that lie close together in an object. The objects stay in the order of their files."""
    by_object: dict[str, list[_Part]] = {}
    for part in parts:
        by_object.setdefault(part.piece.object, []).append(part)
    ranges: list[_Range] = []
    for name, wanted in by_object.items():
        span = None
        for part in sorted(wanted, key=lambda part: part.piece.offset):
            start = part.piece.offset
            end = start + part.piece.size
            if span is None or start - span.end > _MOST_GAP_BYTES or end - span.start > PIECE_BYTES:
                span = _Range(name, start, end)
                ranges.append(span)
            span.end = max(span.end, end)
            span.parts.append(part)
    return ranges
