"""An attempt's log: files named by the offset of their first byte, the oldest dropped past a limit."""

import os
from collections.abc import Iterable
from contextlib import suppress

MASK = b"***"
SHORTEST_MASKED = 4  # masking a shorter value would give it away, and shred the log
_SEGMENTS = 4
_MOST_HELD = 2**20


class Masker:
    """Replaces secret values in a stream, also those that arrive in pieces."""

    def __init__(self, secrets: Iterable[str]) -> None:
        values = {secret.strip().encode(errors="surrogateescape") for secret in secrets}
        self._values = [value for value in values if len(value) >= SHORTEST_MASKED]
        self._held = b""

    def feed(self, data: bytes, last: bool = False) -> bytes:
        if not self._values:
            return data
        data = self._held + data
        cut = len(data)
        if not last and len(self._held) < _MOST_HELD:
            cut = min(_unfinished_at(data, value) for value in self._values)
        parts, done = [], 0
        for start, end in self._spans(data):
            if end > cut:
                cut = min(cut, start)
                break
            parts += [data[done:start], MASK]
            done = end
        self._held = data[cut:]
        return b"".join([*parts, data[done:cut]])

    def _spans(self, data: bytes) -> list[list[int]]:
        found = []
        for value in self._values:
            at = -1
            while (at := data.find(value, at + 1)) >= 0:
                found.append([at, at + len(value)])
        merged: list[list[int]] = []
        for span in sorted(found):
            if merged and span[0] < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], span[1])
            else:
                merged.append(span)
        return merged


def masked(text: str, secrets: Iterable[str]) -> str:
    return Masker(secrets).feed(text.encode(errors="replace"), last=True).decode(errors="replace")


def _unfinished_at(data: bytes, value: bytes) -> int:
    """Where the data's end begins to look like the value's beginning."""
    at = max(0, len(data) - len(value) + 1) - 1
    while (at := data.find(value[:1], at + 1)) >= 0:
        if value.startswith(data[at:]):
            return at
    return len(data)


class LogWriter:
    def __init__(self, attempt: str, limit: int, secrets: Iterable[str], resume: bool = False) -> None:
        self._attempt = attempt
        self._segment_bytes = max(1, limit // _SEGMENTS)
        self._masker = Masker(secrets)
        self._starts = _starts(attempt) if resume else []
        self._file: int | None = None
        self.size = log_size(attempt) if resume else 0
        self.dropped = 0  # bytes that the disk refused

    def write(self, data: bytes, last: bool = False) -> None:
        data = self._masker.feed(data, last)
        try:
            while data:
                file = self._file_with_room()
                written = os.write(file, data[: self._starts[-1] + self._segment_bytes - self.size])
                self.size += written
                data = data[written:]
        except OSError:  # a full disk must not stall or end the action
            self.dropped += len(data)

    def close(self) -> None:
        self.write(b"", last=True)
        self._close_file()

    def _close_file(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _file_with_room(self) -> int:
        if not self._starts or self.size - self._starts[-1] >= self._segment_bytes:
            self._close_file()
            self._starts.append(self.size)
            while len(self._starts) > _SEGMENTS:
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._attempt}/{self._starts.pop(0)}.log")
        if self._file is None:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            self._file = os.open(f"{self._attempt}/{self._starts[-1]}.log", flags, 0o600)
        return self._file


def _starts(attempt: str) -> list[int]:
    try:
        return sorted(int(name[:-4]) for name in os.listdir(attempt) if name.endswith(".log"))
    except FileNotFoundError:
        return []


def log_size(attempt: str) -> int:
    """Of all that was ever written."""
    starts = _starts(attempt)
    return starts[-1] + os.stat(f"{attempt}/{starts[-1]}.log").st_size if starts else 0


def read_log(attempt: str, offset: int, limit: int) -> tuple[int, bytes]:
    """Bytes from `offset`, or from the oldest that rotation has left after it, with their offset."""
    starts = _starts(attempt)
    first = max((index for index, start in enumerate(starts) if start <= offset), default=0)
    for start in starts[first:]:
        try:
            descriptor = os.open(f"{attempt}/{start}.log", os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            if data := os.pread(descriptor, limit, max(0, offset - start)):
                return max(offset, start), data
        finally:
            os.close(descriptor)
    return offset, b""
