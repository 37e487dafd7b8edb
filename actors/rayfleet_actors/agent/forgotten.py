"""Attempts whose files are gone, and which a late or repeated launch must still not start."""

import os
import time
from contextlib import suppress
from pathlib import Path

from rayfleet.storage.files import replace_file
from rayfleet_actors.agent.supervisor.clocks import monotonic_of

_REWRITE_AFTER = 1000


class Forgotten:
    """A set of names on disk. Each expires, as an id may be used again once the head has dropped it."""

    def __init__(self, path: str, seconds: float) -> None:
        self._path = path
        self._seconds = seconds
        self._times: dict[str, float] = {}  # monotonic, while the file has the time of day
        with suppress(FileNotFoundError):
            for line in Path(path).read_text(errors="replace").splitlines():
                with suppress(ValueError):
                    name, at = line.split()
                    self._times[name] = min(monotonic_of(float(at)), time.monotonic())
        self._added = 0
        self._file = self._open()

    def __contains__(self, name: str) -> bool:
        return name in self._times and time.monotonic() - self._times[name] < self._seconds

    def add(self, name: str) -> None:
        self._times[name] = time.monotonic()
        self._added += 1
        with suppress(OSError):
            os.write(self._file, self._line(name))
            if self._added > max(_REWRITE_AFTER, len(self._times) // 2):
                self._added = 0
                self._times = {name: at for name, at in self._times.items() if name in self}
                replace_file(Path(self._path), b"".join(map(self._line, self._times)))
                self.close()
                self._file = self._open()

    def close(self) -> None:
        os.close(self._file)

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def _line(self, name: str) -> bytes:
        age = time.monotonic() - self._times[name]
        return f"{name} {time.time() - age:.3f}\n".encode()
