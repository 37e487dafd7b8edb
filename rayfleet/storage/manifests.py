"""What a stored tree consists of.

A *tree* is a folder or a single file, as it was stored. Its bytes lie in *objects*, each of which is named by
its SHA-256 and never changes. A large file is cut into *pieces* of one object each, and small files share an
object. The *manifest* lists the tree's entries and says where their pieces lie. It is an object itself.
"""

import gzip
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

PIECE_BYTES = 16 * 2**20
MOST_ENTRIES = 1_000_000
WHOLE = "."  # the path of the only entry, in a tree that is a single file


class Piece(NamedTuple):
    digest: str  # the SHA-256 of its own bytes, in hex
    object: str
    offset: int  # in the object
    size: int


class Entry(NamedTuple):
    path: str  # relative, with `/`; a folder comes before what it contains
    kind: Literal["file", "folder", "link"]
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

    @cached_property
    def tree(self) -> str:
        """The tree's id. It follows from the content alone, wherever the pieces lie."""
        content = hashlib.sha256()
        for entry in self.entries:
            digests = [piece.digest for piece in entry.pieces]
            content.update(json.dumps([*entry[:-1], digests]).encode())
        return content.hexdigest()

    @cached_property
    def summary(self) -> Summary:
        files = [entry for entry in self.entries if entry.kind != "folder"]
        return Summary(self.tree, sum(entry.size for entry in files), len(files), self.objects)

    def with_entries(self, entries: Iterable[Entry]) -> "Manifest":
        """Give a selection or a renaming of this tree's entries."""
        chosen = tuple(entries)
        used = {piece.object for entry in chosen for piece in entry.pieces}
        return Manifest(chosen, {name: size for name, size in self.objects.items() if name in used})

    def dump(self) -> bytes:
        lines = [{"format": 1, **vars(self.summary)}, *self.entries]
        return gzip.compress("\n".join(map(json.dumps, lines)).encode(), compresslevel=1, mtime=0)

    @classmethod
    def load(cls, data: bytes) -> "Manifest":
        header, *rows = map(json.loads, gzip.decompress(data).splitlines())
        entries = (Entry(*row[:-1])._replace(pieces=tuple(map(Piece._make, row[-1]))) for row in rows)
        return cls(tuple(entries), header["objects"])


def read_summary(data: bytes) -> Summary:
    """Check a manifest that someone has uploaded, and sum it up."""
    return Manifest.load(data).summary
