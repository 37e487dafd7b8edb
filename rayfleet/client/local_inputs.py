"""Uploads the folders and files that a batch names as inputs, each once."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from rayfleet.client import upload_records
from rayfleet.client.session import Session
from rayfleet.client.storage import keeping, open_repository
from rayfleet.client.transfers import Meter, OnTransfer, TransferProgress
from rayfleet.errors import InvalidInput, LimitExceeded, NotFound
from rayfleet.storage.remembered import Remembered
from rayfleet.storage.repository import Repository
from rayfleet.storage.scanning import Found, Scan, scan
from rayfleet.storage.transfers import Transfer
from rayfleet.storage.uploading import FileChanged, upload

_SMALL_BYTES = 2**20  # such an input's upload is mostly waiting for answers, so several go at once


class LocalInputs:
    """The methods that give trees give them by the paths that were added."""

    def __init__(self, progress: OnTransfer | None) -> None:
        self._progress = progress
        self._sources: dict[Path, Path] = {}  # the real path behind each one given
        self._scans: dict[Path, Scan] = {}  # by real path

    def add(self, path: Path) -> None:
        """List what a folder or a file consists of. Raises InvalidInput unless all of it can be read."""
        if path not in self._sources:
            source = _real_path(path)
            if source not in self._scans:
                self._scans[source] = _listing(path)
            self._sources[path] = source

    def stand_ins(self) -> dict[Path, str]:
        """Make up an id for each tree, which serves to check a batch before anything is read."""
        return self._by_path({each: hashlib.sha256(os.fsencode(each)).hexdigest() for each in self._scans})

    def identify(self) -> dict[Path, str]:
        """Work out each tree's id, and send nothing."""
        return self._store_all(_Nowhere(), "Reading", lambda tree: None)

    @contextmanager
    def sent(self, session: Session) -> Iterator[dict[Path, str]]:
        """Upload what the cluster lacks. The trees stay for some minutes after the block, to be named."""
        with open_repository(session) as repository, keeping(repository) as finished:
            yield self._store_all(repository, "Sending", finished.append)

    def _store_all(
        self, repository: Repository, doing: Literal["Reading", "Sending"], on_stored: Callable[[str], None]
    ) -> dict[Path, str]:
        sizes = {source: listing.size for source, listing in self._scans.items()}
        what = next(iter(self._sources)).name if len(sizes) == 1 else f"{len(sizes):,} inputs"
        meter = Meter(TransferProgress(doing, what, 0, sum(sizes.values())), self._progress)
        trees: dict[Path, str] = {}

        def store(source: Path) -> None:
            trees[source] = _store(source, self._scans[source], repository, meter)
            on_stored(trees[source])

        small = [source for source, size in sizes.items() if size < _SMALL_BYTES]
        try:
            for source in sizes.keys() - small:
                store(source)
            Transfer(0, None, None).in_parallel(store, small)
        finally:
            upload_records.forget_oldest()
        return self._by_path(trees)

    def _by_path(self, trees: Mapping[Path, str]) -> dict[Path, str]:
        return {path: trees[source] for path, source in self._sources.items()}


def _real_path(path: Path) -> Path:
    try:
        return Path(os.path.realpath(path))
    except ValueError:
        raise InvalidInput(f"{str(path)!r:.80} cannot be a file's name; check it") from None


def _listing(path: Path) -> Scan:
    try:
        listing = scan(path, follow_outer_links=True)
    except FileNotFoundError:
        raise InvalidInput(f"{path} does not exist; give a folder, a file, a URL or action:NAME") from None
    except OSError as error:
        raise InvalidInput(f"cannot read {path} ({error.strerror}); check the path and its mode") from None
    except LimitExceeded as error:
        raise InvalidInput(str(error)) from None
    if listing.unreadable:
        first, *others = listing.unreadable
        more = f", and {len(others):,} more" if others else ""
        raise InvalidInput(f"cannot read {first.source} ({first.reason}){more}; mend or remove that")
    return Scan(list(map(_with_plain_mode, listing.found)), began_ns=listing.began_ns)


def _with_plain_mode(found: Found) -> Found:
    """Keep only whether it is executable, so that a copy made under another umask is the same input."""
    mode = 0o755 if found.kind == "folder" or found.mode & 0o100 else 0o644
    return found if found.kind == "link" or found.mode == mode else found._replace(mode=mode)


def _store(source: Path, listing: Scan, repository: Repository, meter: Meter) -> str:
    earlier = upload_records.recall(source)
    manifest = upload(listing, repository, base=earlier, progress=lambda now: meter.note(source, now.done))
    upload_records.remember(source, Remembered.of(manifest, listing), earlier)
    # The upload notices only some changes: not a file that grew, nor one rewritten between two of its pieces.
    for found in listing.found:
        if found.kind == "file" and _has_changed(found):
            raise FileChanged(found.source)
    return manifest.tree


def _has_changed(file: Found) -> bool:
    try:
        status = os.stat(file.source)
    except OSError:
        return True
    return (status.st_size, status.st_mtime_ns) != (file.size, file.modified_ns)


class _Nowhere:
    """A repository that asks for nothing, so that an upload to it only reads."""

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
