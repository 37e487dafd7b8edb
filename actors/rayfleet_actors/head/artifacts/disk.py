"""Shares out the last of the head's disk: logs stop first, then data, so that the store can go on."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rayfleet.specs.units import MIB

BALLAST_FILE = "ballast"


class Reserve(NamedTuple):
    """Free space that something must leave. On a small disk it is a share of the whole."""

    most: int
    share: float

    def on(self, disk_size: int) -> int:
        return min(self.most, int(disk_size * self.share))

    def room(self, folder: Path) -> int:
        """Give the bytes that may still be written to this folder's disk. It may be negative."""
        disk = shutil.disk_usage(folder)
        return disk.free - self.on(disk.total)


LEFT_BY_LOGS = Reserve(1024 * MIB, 0.2)
LEFT_BY_DATA = Reserve(256 * MIB, 0.1)
_BALLAST = Reserve(32 * MIB, 0.08)
_SLICES = 16


class Ballast:
    """A file that holds space for the store, in case something else fills the disk.

    It is given up a slice at a time, just before a write, as whatever filled the disk may take the rest.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / BALLAST_FILE
        self._size = _BALLAST.on(shutil.disk_usage(folder).total)

    def give_way(self) -> None:
        """See to it that a slice's worth of the disk is free, as far as the ballast reaches."""
        with suppress(OSError):
            lacking = self._size // _SLICES - shutil.disk_usage(self._folder).free
            if lacking > 0:
                os.truncate(self._file, max(self._file.stat().st_size - lacking, 0))

    def give_up(self) -> bool:
        """Free all of it if the disk is nearly full, for a write that needs more. Say whether that was so."""
        with suppress(OSError):
            if shutil.disk_usage(self._folder).free < self._size:
                self._file.unlink()
                return True
        return False

    def restore(self) -> None:
        """Take the space again, if the disk can spare it."""
        with suppress(OSError):
            held = self._file.stat().st_size if self._file.exists() else 0
            if held < self._size and shutil.disk_usage(self._folder).free > 2 * self._size - held:
                self._file.touch(mode=0o600)
                with self._file.open("r+b") as file:
                    os.posix_fallocate(file.fileno(), 0, self._size)
