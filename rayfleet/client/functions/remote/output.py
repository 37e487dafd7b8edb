"""What the runner writes to stdout and stderr: it goes to the action's log, and to the client."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

_READ_BYTES = 2**20  # all that a pipe can hold
_MOST_HELD_BYTES = 2**16
HELD_SECONDS = 0.1


class Output:
    """A pipe for one descriptor. It holds the start of a line back, so that workers' lines do not mix."""

    def __init__(self, descriptor: int, send: Callable[[int, bytes], None]) -> None:
        self._descriptor = descriptor
        self._send = send
        self._reading_end, self._writing_end = os.pipe()
        os.set_blocking(self._reading_end, False)  # type: ignore[attr-defined, unused-ignore]
        self._held = b""
        self.due_at: float | None = None

    def fileno(self) -> int:
        return self._reading_end

    def take_its_place(self) -> None:
        """In the runner, make the descriptor lead to the pipe."""
        os.dup2(self._writing_end, self._descriptor)
        os.close(self._writing_end)
        os.close(self._reading_end)

    def read(self) -> None:
        try:
            data = os.read(self._reading_end, _READ_BYTES)
        except BlockingIOError:
            return
        self._log(data)
        held = self._held + data
        whole = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
        if len(held) - whole > _MOST_HELD_BYTES:
            whole = len(held)
        if whole:
            self._send(self._descriptor, held[:whole])
            self.due_at = None
        self._held = held[whole:]
        if self._held and self.due_at is None:
            self.due_at = time.monotonic() + HELD_SECONDS

    def release(self) -> None:
        """Send the start of a line without waiting for its end."""
        if self._held:
            self._send(self._descriptor, self._held)
        self._held = b""
        self.due_at = None

    def _log(self, data: bytes) -> None:
        with suppress(OSError):
            while data:
                data = data[os.write(self._descriptor, data) :]
