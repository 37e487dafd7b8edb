"""What an input's origin does, and the origin of one that is a stored tree."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from rayfleet.storage.downloading import download, read_manifest
from rayfleet.storage.manifests import Manifest
from rayfleet.storage.repository import Source
from rayfleet.storage.snapshots import merged
from rayfleet_actors.agent.inputs import trees
from rayfleet_actors.agent.inputs.entries import Entry, Facts
from rayfleet_actors.agent.workspace.disks import Disk
from rayfleet_actors.agent.workspace.transfers import transfer
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.messages import Head

BLOCK_BYTES = 4096  # what a disk gives even the smallest file
_MOST_DONORS = 4
Cached = list[tuple[Entry, Facts]]


@dataclass(frozen=True)
class Plan:
    size: int  # of its files, or 0 if that is not known
    files: int
    missing: int  # bytes of disk that the entry lacks
    donors: list[Entry] = field(default_factory=list)  # other entries, which have some of its files
    shared: int = 0  # bytes of `missing` that hard links to theirs save


class Origin(Protocol):
    async def entry_on(self, disk: Disk) -> Entry:
        """Name the entry of the input's present version."""

    async def plan(self, entry: Entry, others: Cached) -> Plan:
        """Work out a fetch. `others` are the node's whole entries, the most recently used first."""

    async def fill(self, entry: Entry, donors: list[Entry], progress: Callable[[int], None]) -> None:
        """Make an entry's content right, whatever it has now. `progress` is told the bytes that are done."""


def on_disk(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


class TreeOrigin:
    def __init__(self, given: Input, head: Head) -> None:
        self._input = given
        self._head = head
        self._manifest = Manifest((), {})
        self._reusable: dict[Entry, Manifest] = {}

    async def entry_on(self, disk: Disk) -> Entry:
        return Entry.of(disk, self._input.tree, self._input.is_snapshot)

    async def plan(self, entry: Entry, others: Cached) -> Plan:
        # An input of the same name is most likely an earlier version.
        likely = sorted(others, key=lambda other: other[1].name != self._input.name)
        of_trees = [other for other in likely if other[0].has_manifest()][:_MOST_DONORS]
        return await transfer(self._head, partial(self._plan, entry, of_trees))

    def _plan(self, entry: Entry, others: Cached, source: Source, _: threading.Event) -> Plan:
        if self._input.tree:
            stored = read_manifest(source, self._input.tree)
            self._manifest = merged(stored) if self._input.is_snapshot else stored
        wanted = {piece.digest for file in self._manifest.entries for piece in file.pieces}
        for other, facts in others:
            manifest = other.read_manifest()
            pieces = (piece for file in manifest.entries for piece in file.pieces) if manifest else ()
            # A hard link is made without reading the file, so its tree must be as it was fetched.
            if manifest and any(piece.digest in wanted for piece in pieces) and other.is_intact(facts):
                self._reusable[other] = manifest
        whole = sum(on_disk(file.size) for file in self._manifest.entries)
        missing = max(0, whole - trees.bytes_on_disk(entry.data))
        summary = self._manifest.summary
        return Plan(summary.size, summary.files, missing, list(self._reusable), self._shared_bytes(entry))

    def _shared_bytes(self, entry: Entry) -> int:
        def contents(manifest: Manifest) -> list[tuple[tuple[str, ...], int, int]]:
            return [
                (tuple(piece.digest for piece in file.pieces), file.mode & 0o100, file.size)
                for file in manifest.entries
            ]

        nearby = (manifest for other, manifest in self._reusable.items() if other.is_beside(entry))
        here = {content for manifest in nearby for content in contents(manifest)}
        return sum(on_disk(content[-1]) for content in contents(self._manifest) if content in here)

    async def fill(self, entry: Entry, donors: list[Entry], progress: Callable[[int], None]) -> None:
        def fetch(source: Source, cancelled: threading.Event) -> None:
            download(
                self._manifest,
                source,
                Path(entry.content),
                reuse=[(self._reusable[donor], Path(donor.content)) for donor in donors],
                read_only=True,
                keep_outer_links=True,
                progress=lambda news: progress(news.done),
                cancelled=cancelled.is_set,
            )
            entry.keep_manifest(self._manifest)

        await transfer(self._head, fetch)
