"""An attempt's log: files named by the offset of their first byte, the oldest dropped past a limit."""

import os
from collections.abc import Iterable
from contextlib import suppress

from rayfleet_actors.protocol.masking import Masker

_SEGMENTS = 4


class LogWriter:
    """Writes an attempt's output, masked, and keeps about `limit` bytes of it."""

    def __init__(self, attempt: str, limit: int, secrets: Iterable[str], resume: bool = False) -> None:
        self._attempt = attempt
        self._segment_bytes = max(1, limit // _SEGMENTS)
        self._masker = Masker(secrets)
        self._starts = _starts(attempt) if resume else []
        self._file: int | None = None
        self.size = log_size(attempt) if resume else 0
        self.dropped = 0  # bytes that the disk refused

    @property
    def held_back(self) -> int:
        """How many bytes are not written yet, as they may turn out to be a secret."""
        return self._masker.held_back

    def write(self, data: bytes, last: bool = False) -> None:
        data = self._masker.feed(data, last)
        try:
            while data:
                file = self._file_with_room()
                room = self._starts[-1] + self._segment_bytes - self.size
                written = os.write(file, data[:room])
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
    """List the offsets at which the log's files begin. Any other file is ignored."""
    try:
        names = os.listdir(attempt)
    except OSError:
        return []
    stems = [name.removesuffix(".log") for name in names if name.endswith(".log")]
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def log_size(attempt: str) -> int:
    """Count all bytes that were ever written, with those that rotation has dropped."""
    starts = _starts(attempt)
    if not starts:
        return 0
    try:
        return starts[-1] + os.stat(f"{attempt}/{starts[-1]}.log").st_size
    except OSError:
        return starts[-1]


def read_log(attempt: str, offset: int, limit: int) -> tuple[int, bytes]:
    """Read from `offset`, or from the oldest byte after it that is left. Returns where, and the bytes."""
    starts = _starts(attempt)
    first = max((index for index, start in enumerate(starts) if start <= offset), default=0)
    for start in starts[first:]:
        # Rotation may just have removed it, and one unreadable file must not stop the node's reports.
        with suppress(OSError), open(f"{attempt}/{start}.log", "rb", buffering=0) as file:
            if data := os.pread(file.fileno(), limit, max(0, offset - start)):
                return max(offset, start), data
    return offset, b""


def read_tail(attempt: str, size: int, limit: int) -> bytes:
    """Read about the last `limit` bytes of a log of this size."""
    tail = b""
    offset = max(0, size - limit)
    while True:
        start, data = read_log(attempt, offset, limit)
        if not data:
            return tail
        tail += data
        offset = start + len(data)
