"""Uploads the folders and files that a batch names as inputs, each once."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from rayfleet.client import upload_records
from rayfleet.client.session import Session
from rayfleet.client.storage import keeping, open_repository
from rayfleet.client.transfers import Meter, OnTransfer, TransferProgress
from rayfleet.errors import Conflict, InvalidInput, LimitExceeded
from rayfleet.storage.manifests import Manifest
from rayfleet.storage.reading import FileChanged
from rayfleet.storage.remembered import Remembered
from rayfleet.storage.repository import Repository
from rayfleet.storage.scanning import Found, Scan, scan
from rayfleet.storage.transfers import Transfer
from rayfleet.storage.uploading import describe, upload

_SMALL_BYTES = 2**20  # such an input's upload is mostly waiting for answers, so several go at once


class LocalInputs:
    """The local inputs of one batch. Trees' ids are given by the paths that were added."""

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

    def sizes(self, trees: Mapping[Path, str]) -> dict[str, int]:
        return {tree: self._scans[self._sources[path]].size for path, tree in trees.items()}

    def identify(self) -> dict[Path, str]:
        """Work out each tree's id, and send nothing."""
        return self._each("Reading", describe)

    @contextmanager
    def sent(self, session: Session) -> Iterator[dict[Path, str]]:
        """Upload what the cluster lacks. The trees stay for some minutes after the block, to be named."""
        with open_repository(session) as repository, keeping(repository) as finished:

            def send(listing: Scan, **options: Any) -> Manifest:
                manifest = _upload(listing, repository, **options)
                finished.append(manifest.tree)
                return manifest

            yield self._each("Sending", send)

    def _each(self, doing: Literal["Reading", "Sending"], handle: Callable[..., Manifest]) -> dict[Path, str]:
        """Pass every input to a function that takes the arguments of `describe`."""
        sizes = {source: listing.size for source, listing in self._scans.items()}
        what = next(iter(self._sources)).name if len(sizes) == 1 else f"{len(sizes):,} inputs"
        meter = Meter(TransferProgress(doing, what, 0, sum(sizes.values())), self._progress)
        trees: dict[Path, str] = {}

        def store(source: Path) -> None:
            listing = self._scans[source]
            earlier = upload_records.recall(source)
            manifest = handle(listing, base=earlier, progress=lambda now: meter.note(source, now.done))
            upload_records.remember(source, Remembered.of(manifest, listing), earlier)
            _check_unchanged(listing)
            trees[source] = manifest.tree

        small = [source for source, size in sizes.items() if size < _SMALL_BYTES]
        large = [source for source, size in sizes.items() if size >= _SMALL_BYTES]
        try:
            for source in large:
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


def _upload(listing: Scan, repository: Repository, **options: Any) -> Manifest:
    with suppress(Conflict):  # the head has lost or collected some of what was sent
        return upload(listing, repository, **options)
    return upload(listing, repository, **options)


def _check_unchanged(listing: Scan) -> None:
    """Find what reading does not notice: a file that grew, or was rewritten between two of its pieces."""
    for found in listing.found:
        if found.kind == "file" and _has_changed(found):
            raise FileChanged(found.source)


def _has_changed(file: Found) -> bool:
    try:
        status = os.stat(file.source)
    except OSError:
        return True
    return (status.st_size, status.st_mtime_ns) != (file.size, file.modified_ns)
