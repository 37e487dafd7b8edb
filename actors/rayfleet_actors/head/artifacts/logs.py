"""The head's copy of every attempt's log: a few segment files, each named by its offset."""

import errno
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from rayfleet.errors import StoreError
from rayfleet.storage.files import private_folder
from rayfleet_actors.head.artifacts.disk import LEFT_BY_DATA, LEFT_BY_LOGS
from rayfleet_actors.protocol.messages import AttemptKey

_SEGMENTS = 8
_SHORT_LOG_BYTES = 64 * 2**10  # so that a loud action does not silence the others


class Logs:
    """Keeps each log within a size. The folder's layout is part of the store's format."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self.on_change: Callable[[str], None] = lambda action: None

    def append(self, key: AttemptKey, offset: int, data: bytes) -> None:
        """Add to a log. Bytes that are already here are skipped, so a repeated chunk does no harm."""
        segments = self._segments(key)
        start, length = segments[-1] if segments else (offset, 0)
        end = start + length
        data = data[max(end - offset, 0) :]
        if not data:
            return
        if offset > end or length >= self._most_bytes // _SEGMENTS:
            start = max(offset, end)
        try:
            self._check_room(kept=sum(length for _, length in segments), added=len(data))
            private_folder(self._folder / key.action / str(key.number))
            with open(self._path(key, start), "ab", opener=_for_owner) as file:
                file.write(data)
        except OSError as error:
            raise StoreError(f"The head cannot keep logs ({error}). Free some disk space there.") from error
        self._rotate(key, segments, added=len(data), newest=start)
        self.on_change(key.action)

    def _check_room(self, kept: int, added: int) -> None:
        """Leave the rest of the disk to data and the store. Short logs go on for as long as data may."""
        reserve = LEFT_BY_DATA if kept + added <= _SHORT_LOG_BYTES else LEFT_BY_LOGS
        if reserve.room(private_folder(self._folder)) < added:
            raise OSError(errno.ENOSPC, "its disk is nearly full")

    def _rotate(self, key: AttemptKey, segments: list[tuple[int, int]], added: int, newest: int) -> None:
        """Drop the oldest segments until the log is within its size."""
        excess = sum(length for _, length in segments) + added - self._most_bytes
        for start, length in segments:
            if excess <= 0 or start == newest:
                break
            self._path(key, start).unlink()
            excess -= length

    def read(self, key: AttemptKey, offset: int, limit: int) -> tuple[int, bytes]:
        """Read from `offset`, or from later if rotation has dropped that part. Returns the start too."""
        first = offset
        data = b""
        for start, length in self._segments(key):
            if start + length <= offset:
                continue
            if not data:
                first = max(offset, start)
            elif start != first + len(data) or len(data) >= limit:
                break
            with self._path(key, start).open("rb") as file:
                file.seek(max(offset - start, 0))
                data += file.read(limit - len(data))
        return first, data

    def size(self, key: AttemptKey) -> int:
        """Give the offset of the log's end."""
        segments = self._segments(key)
        return sum(segments[-1]) if segments else 0

    def drop(self, action: str, number: int | None = None) -> None:
        folder = self._folder / action
        shutil.rmtree(folder if number is None else folder / str(number), ignore_errors=True)
        self.on_change(action)

    def _path(self, key: AttemptKey, start: int) -> Path:
        return self._folder / key.action / str(key.number) / str(start)

    def _segments(self, key: AttemptKey) -> list[tuple[int, int]]:
        """List each segment's offset and length, oldest first."""
        try:
            with os.scandir(os.path.join(self._folder, key.action, str(key.number))) as entries:
                files = [entry for entry in entries if entry.name.isdecimal()]
                return sorted((int(file.name), file.stat().st_size) for file in files)
        except (FileNotFoundError, NotADirectoryError):
            return []


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
