"""Reads logs and outputs in place from the backup of a cluster that is down, or from its bucket."""

import io
import threading
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from backports import tarfile

from rayfleet.errors import NotFound
from rayfleet.formats.connection import CLUSTER_FILE
from rayfleet.storage.files import private_folder
from rayfleet.storage.objects import Objects
from rayfleet.storage.platforms import read_at
from rayfleet.storage.ranges import RangeFile, Read
from rayfleet_actors.head.artifacts.layout import DATA_FOLDER, OLD_OUTPUTS, OldOutputs, object_name
from rayfleet_actors.head.store.backup import damage_named
from rayfleet_actors.head.store.catalog import Catalog
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.references import References

if TYPE_CHECKING:
    from rayfleet.specs.storage import StorageSettings

_BUFFER_BYTES = 8 * 2**20


class _Span(NamedTuple):
    """Where a file's bytes lie in the archive."""

    offset: int
    size: int


class SavedFiles:
    """`storage` gives the cluster's `fleet.storage`, and is called only if the archive lacks something."""

    def __init__(
        self,
        archive: IO[bytes],
        store: Store,
        scratch: Path,
        storage: "Callable[[], StorageSettings | None]",
    ) -> None:
        self._archive = archive
        self._path = Path(archive.name)
        self._catalog = Catalog(store)
        self._references = References(store)
        self._scratch = scratch
        self._storage = storage
        self._lock = threading.Lock()  # for the store, and for what is made at first use

    @cached_property
    def _files(self) -> dict[str, _Span]:
        return self._index()

    def _index(self, last_folder: str | None = None) -> dict[str, _Span]:
        """Find the archive's files. After the store, its folders come in the order of their names."""
        files: dict[str, _Span] = {}
        self._archive.seek(0)
        with damage_named(self._path), tarfile.open(fileobj=self._archive, mode="r:") as tar:
            for member in tar:
                if last_folder and member.isdir() and member.name.partition("/")[0] > last_folder:
                    break
                if member.isreg():
                    files[member.name] = _Span(member.offset_data, member.size)
                elif member.islnk() and member.linkname in files:
                    files[member.name] = files[member.linkname]
        return files

    def _read(self, span: _Span, offset: int = 0, size: int | None = None) -> bytes:
        left = max(span.size - offset, 0)
        wanted = left if size is None else min(size, left)
        return read_at(self._archive.fileno(), span.offset + offset, wanted)

    # Trees.

    def find(self, tree: str) -> str | None:
        with self._lock:
            row = self._catalog.tree(tree)
        return row.manifest if row else None

    def get(self, object: str, offset: int = 0, size: int | None = None) -> bytes:
        with self._lock:
            row = self._catalog.object(object)
            origin = row.origin if row else None
            span = self._files.get(origin or "") or self._files.get(f"{DATA_FOLDER}/{object_name(object)}")
            bucket = None if span else self._bucket
        if span:
            return self._read(span, offset, size)
        if bucket is None:
            raise NotFound(
                f"These outputs are not in {self._path}. If they are in a bucket, name it as fleet.storage "
                f"in {self._path.with_name(CLUSTER_FILE)}."
            )
        return bucket.read(object_name(object), offset, size)

    @cached_property
    def _bucket(self) -> Objects | None:
        from rayfleet.storage.opening import open_storage  # slow to import, and `ps` needs no bucket

        storage = self._storage()
        return open_storage(storage, self._path.parent.name) if storage else None

    # Logs.

    def logs_folder(self, action: str) -> Path:
        """Give a folder of logs, laid out as on the head, that has this action's."""
        for name, span in self._files.items():
            match name.split("/"):
                case ["logs", id, attempt, start] if id == action and f"{attempt}{start}".isdecimal():
                    (private_folder(self._scratch / id / attempt) / start).write_bytes(self._read(span))
        return self._scratch

    # The first release's outputs.

    @cached_property
    def _old_outputs(self) -> dict[str, OldOutputs]:
        """The latest of each action. Its `.url` sorts after the `.tar`, from which it was made."""
        names = self._index(last_folder=OLD_OUTPUTS.partition("/")[0])  # so that `ps` reads no further
        return {outputs.action: outputs for outputs in sorted(filter(None, map(OldOutputs.at, names)))}

    def has_old_outputs(self, action: str) -> bool:
        """Say whether the action's outputs are still a tar, which no head has imported."""
        if snapshot := self._references.snapshot(action):
            return self.find(snapshot.tree) is None and action in self._old_outputs
        return action in self._old_outputs

    def old_outputs(self, action: str) -> IO[bytes] | None:
        outputs = self._old_outputs.get(action)
        if outputs is None:
            return None
        if span := self._files.get(outputs._replace(suffix="tar").origin):
            read: Read = partial(self._read, span)
        else:
            read = self._reader_of(self._read(self._files[outputs.origin]).decode(errors="replace"))
        return io.BufferedReader(RangeFile(read, outputs.size), _BUFFER_BYTES)

    def _reader_of(self, url: str) -> Read:
        from rayfleet.storage.opening import access_to, open_bucket

        folder, _, name = url.rpartition("/")
        return partial(open_bucket(folder, access_to(self._storage(), self._path.parent.name)).read, name)
