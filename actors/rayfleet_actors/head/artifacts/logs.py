"""The head's copy of every attempt's log: a few segment files, each named by its offset."""

import os
import shutil
from pathlib import Path

from rayfleet.errors import StoreError
from rayfleet.storage.files import private_folder
from rayfleet_actors.protocol.messages import AttemptKey

_SEGMENTS = 8


class Logs:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder = folder
        self._most_bytes = most_bytes

    def append(self, key: AttemptKey, offset: int, data: bytes) -> None:
        """Bytes that are already here are skipped, so a repeated chunk does no harm."""
        segments = self._segments(key)
        start, length = segments[-1] if segments else (offset, 0)
        end = start + length
        data = data[max(end - offset, 0) :]
        if not data:
            return
        if offset > end or length >= self._most_bytes // _SEGMENTS:
            start = max(offset, end)
        try:
            private_folder(self._folder / key.action / str(key.number))
            with open(self._path(key, start), "ab", opener=_for_owner) as file:
                file.write(data)
        except OSError as error:
            raise StoreError(f"The head cannot keep logs ({error}). Free some disk space there.") from error
        excess = sum(length for _, length in segments) + len(data) - self._most_bytes
        for old, length in segments:
            if excess <= 0 or old == start:
                break
            self._path(key, old).unlink()
            excess -= length

    def read(self, key: AttemptKey, offset: int, limit: int) -> tuple[int, bytes]:
        """Bytes and where they start, which is past `offset` if rotation dropped those before."""
        first, data = offset, b""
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
        """The offset of the log's end."""
        segments = self._segments(key)
        return sum(segments[-1]) if segments else 0

    def drop(self, action: str, number: int | None = None) -> None:
        folder = self._folder / action
        shutil.rmtree(folder if number is None else folder / str(number), ignore_errors=True)

    def _path(self, key: AttemptKey, start: int) -> Path:
        return self._folder / key.action / str(key.number) / str(start)

    def _segments(self, key: AttemptKey) -> list[tuple[int, int]]:
        try:
            with os.scandir(os.path.join(self._folder, key.action, str(key.number))) as entries:
                return sorted((int(e.name), e.stat().st_size) for e in entries if e.name.isdecimal())
        except (FileNotFoundError, NotADirectoryError):
            return []


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
