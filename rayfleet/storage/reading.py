"""Reads the pieces of the files that are being uploaded."""

import os
import stat
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO

from rayfleet.errors import FleetError
from rayfleet.storage.manifests import digest_of
from rayfleet.storage.packing import Cut
from rayfleet.storage.platforms import open_unfollowed, read_at
from rayfleet.storage.scanning import Found

# Called once for each piece, from any thread. The file is read with `read_at`, so threads may share one.
OpenFile = Callable[[Found], AbstractContextManager[BinaryIO]]


class FileChanged(FleetError):
    """A file shrank, vanished or was rewritten between the scan and the end of its upload."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.source = source

    def __str__(self) -> str:
        return f"{self.source} changed while it was being sent. Try again when nothing writes to it."


def open_source(file: Found) -> BinaryIO:
    # It may have been swapped since the scan, for a link, or for a pipe that would block for ever.
    descriptor = open_unfollowed(file.source, os.O_RDONLY)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FileChanged(file.source)
    return open(descriptor, "rb", buffering=0)


def read_cut(cut: Cut, open_file: OpenFile) -> bytes:
    """Read a piece, and note its digest, which must be the one that it had if it was read before."""
    source = cut.file.source
    try:
        with open_file(cut.file) as file:
            data = read_at(file.fileno(), cut.start, cut.size)
    except OSError as error:
        if isinstance(error, FileNotFoundError) or os.path.islink(source) or not os.path.isfile(source):
            raise FileChanged(source) from None
        raise FleetError(f"Cannot read {source}: {error.strerror}.") from None
    digest = digest_of(data)
    if len(data) < cut.size or cut.digest not in ("", digest):
        raise FileChanged(source)
    cut.digest = digest
    return data
