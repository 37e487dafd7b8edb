"""An action's outputs as one tar, which can be read at any offset though it is stored nowhere."""

import tarfile
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

from rayfleet.errors import Conflict, NotFound
from rayfleet.storage.manifests import Entry, Manifest
from rayfleet.storage.snapshots import Snapshot, merged
from rayfleet_actors.head.artifacts.inventory import TRANSFER_KEPT, Inventory
from rayfleet_actors.head.artifacts.layout import OldOutputs
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.protocol.messages import CHUNK_BYTES

_KINDS = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
_END_BYTES = 2 * tarfile.BLOCKSIZE
_MOST_GAP_BYTES = 64 * 2**10  # between two pieces of an object that are read as one range
_MOST_REMEMBERED_ENTRIES = 200_000  # but for the latest tar, however large


class Archive(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def version(self) -> str:
        """It changes whenever the bytes do."""

    async def read(self, offset: int) -> bytes:
        """Give up to 4 MiB, or nothing at the end. Raises Conflict if these outputs are gone."""


class Span(NamedTuple):
    """Bytes of the tar that lie in an object."""

    object: str
    offset: int
    size: int


class TarLayout:
    """Where each entry of a tree lies in its tar. The same entries always give the same bytes."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        lengths = (len(_header(entry)) + entry.size + _padding(entry.size) for entry in entries)
        self._starts = list(accumulate(lengths, initial=0))
        self.size = self._starts[-1] + _END_BYTES

    def parts(self, start: int, end: int) -> Iterator[bytes | Span]:
        first = bisect_right(self._starts, start) - 1
        position = self._starts[first]
        for part in self._parts_from(first):
            size = part.size if isinstance(part, Span) else len(part)
            low = max(start - position, 0)
            high = min(end - position, size)
            if low < high:
                yield (
                    Span(part.object, part.offset + low, high - low)
                    if isinstance(part, Span)
                    else part[low:high]
                )
            position += size
            if position >= end:
                return

    def _parts_from(self, first: int) -> Iterator[bytes | Span]:
        for index in range(first, len(self.entries)):
            entry = self.entries[index]
            yield _header(entry)
            yield from (Span(piece.object, piece.offset, piece.size) for piece in entry.pieces)
            yield bytes(_padding(entry.size))
        yield bytes(_END_BYTES)


def _header(entry: Entry) -> bytes:
    member = tarfile.TarInfo(entry.path)
    member.type = _KINDS[entry.kind]
    member.mode = entry.mode
    member.mtime = entry.modified_ns // 10**9
    member.size = entry.size
    member.linkname = entry.target
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _padding(size: int) -> int:
    return -size % tarfile.BLOCKSIZE


class Archives:
    def __init__(self, inventory: Inventory, storeroom: Storeroom) -> None:
        self._inventory = inventory
        self._storeroom = storeroom
        self._layouts: OrderedDict[str, TarLayout] = OrderedDict()  # the last used comes last

    async def of(self, action: str) -> Archive | None:
        """Give the tar of an action's latest outputs. It stays while it is read, even if replaced."""
        snapshot = self._inventory.references.snapshot(action)
        if snapshot is None:
            return None
        # A download of the first release's tar keeps that, even once it has been imported.
        stored = self._inventory.use_object(snapshot.tree, TRANSFER_KEPT)
        if old := OldOutputs.at(stored.origin if stored else None):
            return _OldArchive(self._inventory, self._storeroom, old)
        layout = await self._layout(action, snapshot)
        return _TreeArchive(self._inventory, self._storeroom, action, snapshot.tree, layout)

    async def _layout(self, action: str, snapshot: Snapshot) -> TarLayout:
        tree = self._inventory.use_tree(snapshot.tree)
        manifest = self._inventory.catalog.object(tree.manifest) if tree and tree.manifest else None
        if manifest is None:
            raise _gone(action)

        def lay_out() -> TarLayout:
            stored = Manifest.load(self._storeroom.read(manifest.name, manifest.origin))
            return TarLayout(merged(stored).entries)

        layout = self._layouts.pop(manifest.name, None) or await self._storeroom.run(lay_out)
        # A small tar weighs as much as a thousand entries, which bounds their number.
        while sum(len(other.entries) + 1000 for other in self._layouts.values()) > _MOST_REMEMBERED_ENTRIES:
            self._layouts.popitem(last=False)
        self._layouts[manifest.name] = layout
        return layout


@dataclass(frozen=True)
class _TreeArchive:
    inventory: Inventory
    storeroom: Storeroom
    action: str
    version: str  # the tree
    layout: TarLayout

    @property
    def size(self) -> int:
        return self.layout.size

    async def read(self, offset: int) -> bytes:
        if self.inventory.use_tree(self.version) is None:
            raise _gone(self.action)
        parts = await self.storeroom.run(lambda: list(self.layout.parts(offset, offset + CHUNK_BYTES)))
        rows = self.inventory.catalog.objects({part.object for part in parts if isinstance(part, Span)})
        return await self.storeroom.run(self._fill, parts, {name: row.origin for name, row in rows.items()})

    def _fill(self, parts: list[bytes | Span], origins: dict[str, str | None]) -> bytes:
        contents: dict[Span, memoryview] = {}
        for run in _runs({part for part in parts if isinstance(part, Span)}):
            name, start, _ = run[0]
            size = max(span.offset + span.size for span in run) - start
            data = self.storeroom.read(name, origins.get(name), start, size)
            if len(data) < size:
                raise NotFound(
                    f"A part of the outputs of {self.action} is missing; check the fleet's storage."
                )
            contents.update({span: memoryview(data)[span.offset - start :][: span.size] for span in run})
        return b"".join(contents[part] if isinstance(part, Span) else part for part in parts)


def _runs(spans: set[Span]) -> list[list[Span]]:
    """Gather the spans that lie close together in one object, as each read may be a request."""
    runs: list[list[Span]] = []
    for span in sorted(spans):
        last = runs[-1][-1] if runs else None
        if last and last.object == span.object and span.offset - last.offset - last.size <= _MOST_GAP_BYTES:
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


@dataclass(frozen=True)
class _OldArchive:
    inventory: Inventory
    storeroom: Storeroom
    tar: OldOutputs

    @property
    def size(self) -> int:
        return self.tar.size

    @property
    def version(self) -> str:
        return self.tar.version

    async def read(self, offset: int) -> bytes:
        if self.inventory.use_object(self.tar.tree, TRANSFER_KEPT) is None:
            raise _gone(self.tar.action)
        size = min(CHUNK_BYTES, self.size - offset)
        if size <= 0:
            return b""
        return await self.storeroom.run(self.storeroom.read, self.tar.tree, self.tar.origin, offset, size)


def _gone(action: str) -> Conflict:
    return Conflict(f"The outputs of {action} were replaced or removed meanwhile; fetch them again.")
