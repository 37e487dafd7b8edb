"""What this machine remembers of each local input's last upload. Losing it costs only time."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from rayfleet.formats.connection import clusters_folder
from rayfleet.storage.remembered import Remembered

MOST_RECORDS = 2000
MOST_BYTES = 512 * 2**20


def recall(source: Path) -> Remembered | None:
    return Remembered.load(_file_of(source))


def remember(source: Path, known: Remembered, earlier: Remembered | None) -> None:
    with suppress(OSError):  # the home folder may be full, or read-only
        if known == earlier:
            os.utime(_file_of(source))
        else:
            known.save(_file_of(source))


def forget_oldest() -> None:
    """Bring the records within their bounds. The latest stays whatever its size."""
    with suppress(OSError):  # another process may be doing the same
        statuses = {file: file.stat() for file in _folder().iterdir()}
        latest_first = sorted(statuses, key=lambda file: -statuses[file].st_mtime_ns)
        size = 0
        for count, file in enumerate(latest_first):
            size += statuses[file].st_size
            if count and (count >= MOST_RECORDS or size > MOST_BYTES):
                file.unlink()


def _folder() -> Path:
    return clusters_folder().with_name("uploads")


def _file_of(source: Path) -> Path:
    return _folder() / hashlib.sha256(os.fsencode(source)).hexdigest()[:32]
