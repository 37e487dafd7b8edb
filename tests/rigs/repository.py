"""A repository of trees in memory, which counts the bytes that travel and can be made to break."""

import random
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pytest

from rayfleet.errors import Conflict, InvalidInput, NoRoom, NotFound, Unavailable
from rayfleet.storage import downloading, packing, uploading
from rayfleet.storage.manifests import digest_of, read_summary
from rayfleet.storage.objects import Objects


class MemoryRepository:
    def __init__(self) -> None:
        self.objects: dict[str, bytes] = {}
        self.trees: dict[str, str] = {}  # the manifest of each
        self.puts: list[str] = []
        self.gets: list[tuple[str, int, int]] = []  # the object, the offset and the size
        self.sent = 0
        self.fetched = 0
        self.room: int | None = None  # in bytes
        self.breaks_after: int | None = None  # this many more puts and gets
        self._announced: dict[str, int] = {}
        self._lock = threading.Lock()

    def reset_counts(self) -> None:
        self.puts.clear()
        self.gets.clear()
        self.sent = 0
        self.fetched = 0

    def find(self, tree: str) -> str | None:
        return self.trees.get(tree)

    def get(self, object: str, offset: int = 0, size: int | None = None) -> bytes:
        with self._lock:
            self._break_if_due()
            if object not in self.objects:
                raise NotFound(f"There is no object {object}.")
            data = self.objects[object][offset : None if size is None else offset + size]
            self.gets.append((object, offset, len(data)))
            self.fetched += len(data)
            return data

    def missing(self, sizes: Mapping[str, int]) -> set[str]:
        with self._lock:
            absent = {name: size for name, size in sizes.items() if name not in self.objects}
            needed = sum(map(len, self.objects.values())) + sum(absent.values())
            if absent and self.room is not None and needed > self.room:
                raise NoRoom("The storage is full.")
            self._announced.update(absent)
            return set(absent)

    def put(self, object: str, data: bytes) -> None:
        if self._announced.get(object) != len(data) or digest_of(data) != object:
            raise InvalidInput(f"These are not the bytes that were announced as {object}.")
        with self._lock:
            self._break_if_due()
            self.objects[object] = data
            self.puts.append(object)
            self.sent += len(data)

    def commit(self, manifest: str) -> None:
        if manifest not in self.objects:
            raise Conflict("The manifest is not there.")
        summary = read_summary(self.objects[manifest])
        if any(len(self.objects.get(name, b"")) != size for name, size in summary.objects.items()):
            raise Conflict("An object of the tree is not there.")
        self.trees.setdefault(summary.tree, manifest)

    def _break_if_due(self) -> None:
        if self.breaks_after == 0:
            raise Unavailable("The connection broke.")
        if self.breaks_after is not None:
            self.breaks_after -= 1


def write_files(folder: Path, files: Mapping[str, bytes | str]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def files_in(folder: Path) -> dict[str, bytes]:
    """Read every file in a folder, but for those behind links."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


class ServedDesk:
    """A desk for a file server, or for anything else that signs URLs, with a catalog in memory."""

    def __init__(self, objects: Objects, sign: Callable[[str, str, int | None], str]) -> None:
        self.objects = objects
        self.sign = sign
        self.trees: dict[str, str] = {}
        self.calls: list[tuple[str, int]] = []  # each with its number of objects

    def find_tree(self, tree: str) -> str | None:
        self.calls.append(("find", 1))
        return self.trees.get(tree)

    def offer_objects(self, sizes: Mapping[str, int]) -> dict[str, str]:
        self.calls.append(("offer", len(sizes)))
        absent = (name for name in sizes if self.objects.size(f"objects/{name}") is None)
        return {name: self.sign("PUT", name, sizes[name]) for name in absent}

    def locate_objects(self, objects: Sequence[str]) -> dict[str, str]:
        self.calls.append(("locate", len(objects)))
        return {name: self.sign("GET", name, None) for name in objects}

    def commit_tree(self, manifest: str) -> None:
        self.calls.append(("commit", 1))
        summary = read_summary(self.objects.read(f"objects/{manifest}"))
        if any(self.objects.size(f"objects/{name}") != size for name, size in summary.objects.items()):
            raise Conflict("An object of the tree is not there.")
        self.trees.setdefault(summary.tree, manifest)


def noise(size: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(size)


PIECE = 16 * 2**10
SMALL = 2**10


def scale_down(monkeypatch: pytest.MonkeyPatch) -> None:
    """Make pieces and packs a thousandth of their size, so that small folders have many."""
    for module in (packing, uploading, downloading):
        for name in (
            "PIECE_BYTES",
            "SMALL_BYTES",
            "_LEAST_PACK_BYTES",
            "_MOST_PACK_BYTES",
            "_MOST_GAP_BYTES",
        ):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, getattr(module, name) // 1024)
