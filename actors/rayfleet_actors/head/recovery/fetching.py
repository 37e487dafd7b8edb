"""Reads the copy out of the bucket, and changes nothing there. Every call blocks."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rayfleet.protocol import copies
from rayfleet.protocol.copies import Chain, Part
from rayfleet.storage.files import sync_to_disk
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.recovery import log_parts, packing
from rayfleet_actors.head.store import copying
from rayfleet_actors.head.store.database import STORE_FILE
from rayfleet_actors.head.store.journal import Statement

_AT_ONCE = 16
_RANGE_BYTES = 32 * 2**20


def fetch_chain(objects: Objects, chain: Chain, folder: Path) -> None:
    """Rebuild the store in the format in which it was copied. Opening it migrates it."""
    store_file = folder / STORE_FILE
    _fetch_whole(objects, chain.whole, store_file)
    copying.replay(store_file, _commits(objects, chain))
    sync_to_disk(store_file)


def _fetch_whole(objects: Objects, whole: Part, store_file: Path) -> None:
    store_file.touch(mode=0o600)
    with tempfile.TemporaryFile(dir=store_file.parent) as packed, store_file.open("wb") as unpacked:
        while packed.write(objects.read(whole.name, packed.tell(), _RANGE_BYTES)) == _RANGE_BYTES:
            pass
        packed.seek(0)
        try:
            packing.unpack_whole(packed, unpacked, f"{objects}/{whole.name}")
        except packing.Undecodable as error:
            raise copies.damaged(objects, f"{whole.name} cannot be read ({error})") from error


def _commits(objects: Objects, chain: Chain) -> Iterator[list[Statement]]:
    """Yield each commit once and in order. A missing one is refused, as it may have revoked a token."""
    expected = chain.whole.last + 1
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        contents = pool.map(objects.read, [part.name for part in chain.changes])
        for part, content in zip(chain.changes, contents, strict=True):
            if part.first > expected:
                raise copies.damaged(objects, f"the commits from {expected} to {part.first - 1} are missing")
            try:
                commits = packing.unpack_changes(content, f"{objects}/{part.name}")
            except packing.Undecodable as error:
                raise copies.damaged(objects, f"{part.name} cannot be read ({error})") from error
            yield from (statements for number, statements in commits if number >= expected)
            expected = max(expected, part.last + 1)


def fetch_logs(objects: Objects, logs: Logs, store_file: Path) -> None:
    """Add the copy's logs of every attempt that a fetched store has."""
    placings = copying.all_placings(store_file)

    def fetch(parts: list[log_parts.LogPart]) -> None:
        for part in parts:
            logs.append(part.key, part.start, log_parts.read(objects, part))

    by_attempt = log_parts.by_attempt(log_parts.listing(objects), placings)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(fetch, by_attempt.values()))
