"""What a stored tree consists of.

A *tree* is a folder or a single file, as it was stored. Its bytes lie in *objects*, each of which is named by
its SHA-256 and never changes. A large file is cut into *pieces* of one object each, and small files share an
object. The *manifest* lists the tree's entries and says where their pieces lie. It is an object itself.

A manifest is stored as gzipped lines of JSON: a header, then a line for each object, then one for each entry.
The pieces of a huge file go on in further lines, so that no line takes long to read.
"""

import gzip
import hashlib
import io
import json
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from rayfleet.errors import FleetError, InvalidInput, LimitExceeded
from rayfleet.storage.versions import Format

PIECE_BYTES = 16 * 2**20
MOST_ENTRIES = 1_000_000
MOST_OBJECTS = 1_000_000
MOST_PIECES = 2**18  # of one file, which makes 4 TiB
MOST_MANIFEST_BYTES = 128 * 2**20  # as it is stored
WHOLE = "."  # the path of the only entry, in a tree that is a single file
DIGEST = re.compile(r"[0-9a-f]{64}")

Kind = Literal["file", "folder", "link"]

_FORMAT = Format("manifest")
_MOST_TEXT_BYTES = 512 * 2**20
_MOST_LINE_BYTES = 256 * 2**10
_MOST_LINES = 2 * MOST_ENTRIES + MOST_OBJECTS
_PIECES_IN_LINE = 1000
_MOST_PATH_BYTES = 4095
_END: Any = object()
_BYTES_BETWEEN_PAUSES = 16 * 2**10


class Piece(NamedTuple):
    digest: str  # the SHA-256 of its own bytes, in hex
    object: str
    offset: int  # in the object
    size: int


class Entry(NamedTuple):
    path: str  # relative, with `/`; a folder comes before what it contains
    kind: Kind
    mode: int = 0o644  # the permission bits
    modified_ns: int = 0  # 0 where times are not kept
    target: str = ""  # of a link
    pieces: tuple[Piece, ...] = ()

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


@dataclass(frozen=True)
class Summary:
    """All that the head needs to know of a manifest."""

    tree: str
    size: int  # of its files, in bytes
    files: int
    objects: dict[str, int]  # the size of each that holds a piece


@dataclass(frozen=True)
class Manifest:
    entries: tuple[Entry, ...]
    objects: dict[str, int]  # the size of each that holds a piece

    @property
    def tree(self) -> str:
        """The tree's id. It follows from the content alone, wherever the pieces lie."""
        return self.summary.tree

    @cached_property
    def summary(self) -> Summary:
        return _sum_up(self.entries, self.objects)

    @cached_property
    def stored_as(self) -> str:
        """The name of the object that the manifest itself is stored as."""
        return digest_of(self.dump())

    @property
    def is_single_file(self) -> bool:
        return bool(self.entries) and self.entries[0].path == WHOLE

    def with_entries(self, entries: Iterable[Entry]) -> "Manifest":
        """Give a selection or a renaming of this tree's entries."""
        chosen = tuple(entries)
        used = {piece.object for entry in chosen for piece in entry.pieces}
        return Manifest(chosen, {name: size for name, size in self.objects.items() if name in used})

    def dump(self) -> bytes:
        stored = io.BytesIO()
        with gzip.GzipFile(fileobj=stored, mode="wb", compresslevel=1, mtime=0) as packed:
            text = io.TextIOWrapper(packed, encoding="ascii", newline="\n")
            text.writelines(f"{_to_json(row)}\n" for row in self._rows())
            text.flush()
        return stored.getvalue()

    def _rows(self) -> Iterator[object]:
        yield _FORMAT.stamp({**vars(self.summary), "objects": len(self.objects)})
        numbers = {name: number for number, name in enumerate(sorted(self.objects))}
        for name in numbers:
            yield [name, self.objects[name]]
        for entry in self.entries:
            pieces = [[digest, numbers[name], offset, size] for digest, name, offset, size in entry.pieces]
            yield from _entry_rows(entry, pieces)

    @classmethod
    def load(cls, data: bytes) -> "Manifest":
        """Read and check a stored manifest. Raises InvalidInput or LimitExceeded."""
        with _explained():
            reader = _Reader(data)
            manifest = cls(tuple(reader.entries()), reader.objects)
            reader.confirm(manifest.summary)
        vars(manifest)["stored_as"] = digest_of(data)
        return manifest

    @classmethod
    def load_own(cls, data: bytes) -> "Manifest":
        """Read a manifest that this machine wrote for itself. It is quicker, as only damage is looked for."""
        with _explained():
            reader = _TrustingReader(data)
            manifest = cls(tuple(reader.entries()), reader.objects)
            vars(manifest).update(summary=reader.claimed(), stored_as=digest_of(data))
        return manifest


def read_summary(data: bytes) -> Summary:
    """Check a manifest as `load` does, and sum it up, without holding its entries in memory."""
    with _explained():
        reader = _Reader(data)
        summary = _sum_up(reader.entries(), reader.objects)
        reader.confirm(summary)
    return summary


def digest_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def check_entries(entries: Iterable[Entry]) -> None:
    """Raise InvalidInput unless every entry has a place of its own, in a folder of the tree."""
    layout = _Layout()
    with _explained():
        for entry in entries:
            layout.add(entry)


_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _entry_rows(entry: Entry, pieces: Sequence[object]) -> Iterator[object]:
    yield [*entry[:-1], pieces[:_PIECES_IN_LINE]]
    for start in range(_PIECES_IN_LINE, len(pieces), _PIECES_IN_LINE):
        yield {"pieces": pieces[start : start + _PIECES_IN_LINE]}


def _sum_up(entries: Iterable[Entry], objects: dict[str, int]) -> Summary:
    content = hashlib.sha256()
    size = 0
    files = 0
    for entry in entries:
        pieces = [(piece.digest, piece.size) for piece in entry.pieces]
        for row in _entry_rows(entry, pieces):
            content.update(_to_json(row).encode())
        size += entry.size
        files += entry.kind != "folder"
    return Summary(content.hexdigest(), size, files, objects)


class _Layout:
    """The paths met so far. It keeps their hashes, so that long paths take no more memory than short ones."""

    def __init__(self) -> None:
        self._is_folder: dict[int, bool] = {}
        self._is_single_file = False

    def add(self, entry: Entry) -> None:
        path = _name_bytes(entry.path)
        folder, slash, name = path.rpartition(b"/")
        if self._is_single_file:
            raise ValueError("it has more entries after that of a single file")
        if entry.path == WHOLE and entry.kind == "file" and not self._is_folder:
            self._is_single_file = True
        elif name in (b"", b".", b"..") or (slash and not self._is_folder.get(hash(folder))):
            raise ValueError(f"{entry.path[:200]!r} is not in one of its folders")
        if hash(path) in self._is_folder:
            raise ValueError(f"{entry.path[:200]!r} is listed twice")
        if len(self._is_folder) >= MOST_ENTRIES:
            raise LimitExceeded(f"A stored folder may have at most {MOST_ENTRIES:,} files and folders.")
        if entry.kind == "link" and not _name_bytes(entry.target):
            raise ValueError(f"the link {entry.path[:200]!r} has no target")
        self._is_folder[hash(path)] = entry.kind == "folder"


class _Reader:
    """Reads a stored manifest line by line, and trusts nothing in it."""

    def __init__(self, data: bytes) -> None:
        if len(data) > MOST_MANIFEST_BYTES:
            raise _too_large()
        self._rows = _rows_of(data)
        self._header = _FORMAT.upgrade(next(self._rows, None), "of these files")
        if not _is_within(self._header["objects"], 0, MOST_OBJECTS):
            raise _too_large()
        self.objects: dict[str, int] = {}
        for _ in range(self._header["objects"]):
            name, size = next(self._rows, ("", 0))
            if not DIGEST.fullmatch(name) or name in self.objects or not _is_within(size, 1, 2**62):
                raise ValueError("an object has a wrong name or size")
            self.objects[name] = size
        self._names = list(self.objects)
        self._unused = set(self.objects)
        self._layout = _Layout()

    def entries(self) -> Iterator[Entry]:
        row: Any = next(self._rows, _END)
        while row is not _END:
            path, kind, mode, modified_ns, target, listed = row
            pieces = [self._piece(*fields) for fields in listed]
            while isinstance(row := next(self._rows, _END), dict):
                pieces += [self._piece(*fields) for fields in row["pieces"]]
                if len(pieces) > MOST_PIECES:
                    raise _too_large()
            entry = Entry(path, kind, mode, modified_ns, target, tuple(pieces))
            self._check(entry)
            yield entry

    def _check(self, entry: Entry) -> None:
        self._layout.add(entry)
        if not _is_well_formed(entry):
            raise ValueError(f"{entry.path[:200]!r} has a wrong kind, mode, time or target")

    def _piece(self, digest: str, number: int, offset: int, size: int) -> Piece:
        if not DIGEST.fullmatch(digest) or not _is_within(number, 0, len(self._names) - 1):
            raise ValueError("a piece has a wrong digest or object")
        name = self._names[number]
        if not _is_within(size, 1, PIECE_BYTES) or not _is_within(offset, 0, self.objects[name] - size):
            raise ValueError("a piece does not lie within its object")
        if size == self.objects[name] and digest != name:
            raise ValueError("a piece fills an object of another digest")
        self._unused.discard(name)
        return Piece(digest, name, offset, size)

    def confirm(self, summary: Summary) -> None:
        if self._unused:
            raise ValueError("it names an object that holds none of its pieces")
        if summary != self.claimed():
            raise ValueError("its id or its sums do not follow from its entries")

    def claimed(self) -> Summary:
        return Summary(self._header["tree"], self._header["size"], self._header["files"], self.objects)


class _TrustingReader(_Reader):
    def _check(self, entry: Entry) -> None:
        pass

    def _piece(self, digest: str, number: int, offset: int, size: int) -> Piece:
        return Piece(digest, self._names[number], offset, size)


def _rows_of(data: bytes) -> Iterator[Any]:
    """Parse the lines, some kilobytes at a time."""
    text = gzip.GzipFile(fileobj=io.BytesIO(data))
    count = 0
    read = 0
    while block := text.read(_BYTES_BETWEEN_PAUSES):
        line_end = text.readline(_MOST_LINE_BYTES)
        lines = (block + line_end).splitlines()
        count += len(lines)
        read += len(block) + len(line_end)
        if len(line_end) == _MOST_LINE_BYTES or read > _MOST_TEXT_BYTES or count > _MOST_LINES:
            raise _too_large()
        rows = json.loads(f"[{b','.join(lines).decode()}]")
        if len(rows) != len(lines):
            raise ValueError("a line is not one value")
        yield from rows
        time.sleep(0)  # hands the interpreter to a thread that waits, such as the scheduler's


def _is_well_formed(entry: Entry) -> bool:
    if not _is_within(entry.mode, 0, 0o777) or not _is_within(entry.modified_ns, -(2**63), 2**63 - 1):
        return False
    if entry.kind == "link":
        return not entry.pieces
    return entry.target == "" and (entry.kind == "file" or (entry.kind == "folder" and not entry.pieces))


def _is_within(number: object, least: int, most: int) -> bool:
    return type(number) is int and least <= number <= most


def _name_bytes(text: str) -> bytes:
    name = text.encode(errors="surrogateescape")
    if b"\0" in name or len(name) > _MOST_PATH_BYTES:
        raise ValueError(f"{text[:200]!r} cannot be a path")
    return name


def _too_large() -> LimitExceeded:
    return LimitExceeded("The list of these files is too large to store. Split them among several folders.")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except FleetError:
        raise
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"The list of stored files is not valid: {error}.") from None
    except (TypeError, LookupError, AttributeError, RecursionError):
        raise InvalidInput("The list of stored files is not valid: a line has the wrong shape.") from None
