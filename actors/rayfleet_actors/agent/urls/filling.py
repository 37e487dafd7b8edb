"""Lists an input that is given by URL, and fetches it into a folder. Both block."""

import hashlib
import json
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rayfleet.errors import FleetError, NotFound
from rayfleet.specs.units import MIB
from rayfleet.storage import web
from rayfleet.storage.keys import own_variables
from rayfleet.storage.versions import Format
from rayfleet_actors.agent.urls.fetching import Fetcher
from rayfleet_actors.agent.urls.readers import UNKNOWN, Bucket, Link, Reader, SourceChanged, ThroughHead
from rayfleet_actors.agent.workspace.workspaces import remove_tree
from rayfleet_actors.protocol.messages import Head
from rayfleet_actors.protocol.sources import RemoteFile

__all__ = ["CONTENT", "Listing", "Source", "SourceChanged", "fetch_source", "list_source"]

CONTENT = "content"
RANGE_BYTES = 32 * MIB
_RECORD = "source.json"
_RECORD_FORMAT = Format("record of a fetched source")
_DRAFTS = "drafts"
_BATCH_FILES = 500


class Source:
    """A URL, as one action may read it. Make it on the agent's loop."""

    def __init__(self, url: str, env: Mapping[str, str], head: Head) -> None:
        self.name = web.shown(url).rstrip("/")
        is_link = url.lower().startswith("http")
        self.reader: Reader = (
            Link(url) if is_link else Bucket(url, ThroughHead(url, own_variables(url, env), head))
        )


@dataclass(frozen=True)
class Listing:
    files: list[RemoteFile]
    size: int  # in bytes; 0 if it is not known
    version: str  # changes with any file

    @property
    def is_file(self) -> bool:
        return not self.files[0].name


def list_source(source: Source, cancelled: threading.Event) -> Listing:
    with Fetcher(source.reader, cancelled) as fetcher:
        listed, size = fetcher.files()
    files = _as_files(source.name, listed)
    # A file without a version is never taken for one that was fetched before.
    identity = [(file.name, file.size, file.version or secrets.token_hex()) for file in files]
    return Listing(files, size, hashlib.sha256(json.dumps(identity).encode()).hexdigest())


def _as_files(source: str, listed: list[RemoteFile]) -> list[RemoteFile]:
    """Drop the markers of folders, and refuse keys that cannot be paths."""
    if len(listed) == 1 and not listed[0].name:
        return listed
    folders: set[str] = set()
    for file in listed:
        parts = file.name.split("/")
        if {"", ".", ".."} & set(parts) or "\0" in file.name:
            raise FleetError(f"{source} has the key {file.name[:200]!r}, which cannot be a path; rename it")
        folders.update("/".join(parts[:depth]) for depth in range(1, len(parts)))
    for file in listed:
        if file.size and file.name in folders:
            raise FleetError(f"{source} has both a file and a folder named {file.name[:200]!r}; rename one")
    # Of an empty marker and a file with the same name, the file is the later here.
    files = {file.name: file for file in sorted(listed) if file.name not in folders}
    return list(files.values())


def fetch_source(
    source: Source,
    listing: Listing,
    folder: str,
    cancelled: threading.Event,
    earlier: str | None = None,
    progress: Callable[[int], None] = lambda done: None,
) -> str:
    """Fill a folder, or go on filling it, and return the path of the content in it.

    `earlier` is such a folder for another version of the source. What has not changed is taken from there.
    """
    _begin(folder, listing)
    reusable = _recorded(earlier).get("files", {}) if earlier else {}
    with Fetcher(source.reader, cancelled, is_long=True) as fetcher:
        filling = _Filling(source.name, folder, fetcher, progress)
        for first in range(0, len(listing.files), _BATCH_FILES):
            fetcher.check()
            batch = listing.files[first : first + _BATCH_FILES]
            for file in batch:
                if earlier and file.version and reusable.get(file.name) == [file.size, file.version]:
                    filling.reuse(file, earlier)
            filling.fetch(batch)
    remove_tree(f"{folder}/{_DRAFTS}")
    return f"{folder}/{CONTENT}"


def _begin(folder: str, listing: Listing) -> None:
    """Empty the folder, unless it was begun for this version since the last boot. Nothing here is synced."""
    stamp = {"version": listing.version, "boot": _boot()}
    if not stamp.items() <= _recorded(folder).items():
        for name in (_RECORD, CONTENT, _DRAFTS):
            remove_tree(f"{folder}/{name}")
        files = {file.name: (file.size, file.version) for file in listing.files}
        _RECORD_FORMAT.write(Path(folder, _RECORD), stamp | {"files": files})
    os.makedirs(f"{folder}/{_DRAFTS}", exist_ok=True)


def _boot() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


def _recorded(folder: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return _RECORD_FORMAT.read(Path(folder, _RECORD))
    return {}


def _path(folder: str, file: RemoteFile) -> str:
    return f"{folder}/{CONTENT}/{file.name}".rstrip("/")


def _is_whole(path: str, file: RemoteFile) -> bool:
    """A fetched file gets its source's time last, so any later write shows."""
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return file.size in (found.st_size, UNKNOWN) and found.st_mtime == int(file.modified_at)


class _Filling:
    def __init__(self, source: str, folder: str, fetcher: Fetcher, progress: Callable[[int], None]) -> None:
        self._source = source
        self._folder = folder
        self._fetcher = fetcher
        self._progress = progress
        self._done = 0
        self._counting = threading.Lock()

    def reuse(self, file: RemoteFile, earlier: str) -> None:
        old, new = _path(earlier, file), _path(self._folder, file)
        if not _is_whole(old, file) or os.path.lexists(new):
            return
        self._make_folder(os.path.dirname(new))
        try:
            os.link(old, new)
        except OSError:  # it is on another disk, or has just been evicted
            with suppress(FileNotFoundError):
                shutil.copy2(old, new)

    def fetch(self, files: list[RemoteFile]) -> None:
        lacking = []
        for file in files:
            if _is_whole(_path(self._folder, file), file):
                self._count(max(file.size, 0))
            else:
                lacking.append(file)
        if lacking:
            self._fetcher.expect(lacking)
            self._fetcher.run(job for file in lacking for job in self._jobs(file))
            for file in lacking:
                if file.size > RANGE_BYTES:
                    self._finish(file)

    def _jobs(self, file: RemoteFile) -> Iterator[Callable[[], None]]:
        if file.size <= RANGE_BYTES:
            yield partial(self._fetch_whole, file)
            return
        for start in range(0, file.size, RANGE_BYTES):
            yield partial(self._fetch_range, file, start, min(start + RANGE_BYTES, file.size))

    def _fetch_whole(self, file: RemoteFile) -> None:
        try:
            self._copy(file, 0, file.size)
        except SourceChanged as change:
            # A listing shows the marker `a/` of an empty folder as an empty file `a`, which is not there.
            if file.size or not isinstance(change.__cause__, NotFound):
                raise
            self._make_folder(_path(self._folder, file))
        else:
            self._finish(file)

    def _fetch_range(self, file: RemoteFile, start: int, end: int) -> None:
        mark = Path(f"{self._draft(file)}.{start}-{end}")
        if mark.exists() and os.path.exists(self._draft(file)):
            self._count(end - start)
            return
        self._copy(file, start, end)
        mark.touch()

    def _copy(self, file: RemoteFile, start: int, end: int) -> None:
        reached = start

        def write(offset: int, data: bytes) -> None:
            nonlocal reached
            draft.seek(offset)
            draft.write(data)
            self._count(offset + len(data) - reached)
            reached = offset + len(data)

        self._fetcher.check()
        with open(os.open(self._draft(file), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as draft:
            try:
                self._fetcher.copy(file, start, end, write)
            except NotFound as absence:
                raise SourceChanged(f"{self._source}/{file.name}".rstrip("/")) from absence
            if file.size == UNKNOWN:
                draft.truncate(reached)

    def _finish(self, file: RemoteFile) -> None:
        self._fetcher.check()
        draft, path = self._draft(file), _path(self._folder, file)
        self._make_folder(os.path.dirname(path))
        os.utime(draft, (int(file.modified_at),) * 2)
        os.chmod(draft, 0o444)
        os.replace(draft, path)

    def _make_folder(self, path: str) -> None:
        """Make a folder that a container's user can read, whatever the umask."""
        if path != self._folder and not os.path.isdir(path):
            self._make_folder(os.path.dirname(path))
            with suppress(FileExistsError):
                os.mkdir(path)
            os.chmod(path, 0o755)

    def _draft(self, file: RemoteFile) -> str:
        return f"{self._folder}/{_DRAFTS}/{hashlib.sha256(file.name.encode()).hexdigest()}"

    def _count(self, size: int) -> None:
        with self._counting:
            self._done += size
            self._progress(self._done)
