"""Keeps files as they were listed, while the attempt goes on to replace and delete them."""

import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from rayfleet.storage.scanning import Found
from rayfleet.storage.transfers import Cancelled
from rayfleet.storage.uploading import FileChanged

_SMALL_BYTES = 2**20
_BLOCK_BYTES = 8 * 2**20
_MOST_OPEN_FILES = 128
_SHARE_OF_FREE_DISK = 0.5


class Capture:
    """Small files are copied to one that has no name, and large ones are kept open.

    What is beyond its limits is read where it lies. Either way a change is noticed, and raises FileChanged.
    Hard links would serve too, but change a file's times, which makes programs such as tar fail.
    """

    def __init__(self, logs: Collection[str] = ()) -> None:
        self._logs = logs
        self._closing = ExitStack()
        self._open_files: dict[str, BinaryIO] = {}
        self._copies: dict[str, BinaryIO] = {}
        self._spool: BinaryIO | None = None
        self._spooled: dict[str, int] = {}  # the offset of each

    def close(self) -> None:
        self._closing.close()

    def take(
        self, files: Iterable[Found], rewritten: Collection[str], disk: str, cancelled: threading.Event
    ) -> None:
        """Capture files. Those `rewritten` in place are copied whatever their size, if `disk` has room."""
        room = shutil.disk_usage(disk).free * _SHARE_OF_FREE_DISK
        to_copy = []
        for found in sorted(files, key=lambda found: -found.size):
            if found.size >= _SMALL_BYTES and len(self._open_files) < _MOST_OPEN_FILES:
                self._open_files[found.path] = self._closing.enter_context(_open(found))
            is_at_risk = found.source in rewritten and found.path in self._open_files
            if (found.size < _SMALL_BYTES or is_at_risk) and 0 < found.size <= room:
                room -= found.size
                to_copy.append(found)
        with suppress(OSError):  # the disk is full after all
            for found in sorted(to_copy, key=lambda found: -found.changed_ns):  # the likeliest to change
                self._copy(found, disk, cancelled)

    def _copy(self, found: Found, disk: str, cancelled: threading.Event) -> None:
        is_small = found.size < _SMALL_BYTES
        copy = self._spool if is_small else None
        if copy is None:
            copy = self._closing.enter_context(tempfile.TemporaryFile(dir=disk, buffering=0))  # noqa: SIM115
        if is_small:
            self._spool = copy
        start = copy.tell()
        with self.open(found) as original:
            while (done := copy.tell() - start) < found.size:
                if cancelled.is_set():
                    raise Cancelled("The save was cancelled.")
                count = min(_BLOCK_BYTES, found.size - done)
                if not os.sendfile(copy.fileno(), original.fileno(), done, count):
                    raise FileChanged(found.source)
        if is_small:
            self._spooled[found.path] = start
        else:
            self._copies[found.path] = copy

    @contextmanager
    def open(self, found: Found) -> Iterator[BinaryIO]:
        """Give a file's bytes as they were listed. This is the engine's `OpenFile`."""
        if found.path in self._copies:
            yield self._copies[found.path]
        elif self._spool and found.path in self._spooled:
            with open(os.memfd_create("output"), "wb") as file:
                file.write(os.pread(self._spool.fileno(), found.size, self._spooled[found.path]))
                file.flush()
                yield file
        else:
            with ExitStack() as closing:
                original = self._open_files.get(found.path) or closing.enter_context(_open(found))
                yield original
                self._check(found, os.fstat(original.fileno()))

    def _check(self, found: Found, now: os.stat_result) -> None:
        if found.path in self._logs:
            is_intact = now.st_size >= found.size
        else:
            is_intact = (now.st_size, now.st_mtime_ns) == (found.size, found.modified_ns)
        if not is_intact:
            raise FileChanged(found.source)


def _open(found: Found) -> BinaryIO:
    try:
        descriptor = os.open(found.source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        if os.path.isfile(found.source) and not os.path.islink(found.source):
            raise
        raise FileChanged(found.source) from None
    if os.fstat(descriptor).st_ino != found.inode:
        os.close(descriptor)
        raise FileChanged(found.source)
    return open(descriptor, "rb", buffering=0)


def expose_mapped_writes(files: Iterable[Found]) -> None:
    """Flush files that are open. Until then, more writes to a mapped page leave a file's times alone."""
    for found in files:
        with suppress(OSError), _open(found) as file:
            os.fdatasync(file.fileno())


def check_folders(folders: Iterable[Found]) -> None:
    """Raise FileChanged if a folder gained or lost a name while it was being listed."""
    for found in folders:
        try:
            is_same = os.lstat(found.source).st_mtime_ns == found.modified_ns
        except OSError:
            is_same = False
        if not is_same:
            raise FileChanged(found.source)
