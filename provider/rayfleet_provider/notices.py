"""Messages that must reach the user through all that `ray up` and `ray down` print."""

import sys
import time

from rayfleet.protocol.notices import NOTE, PROGRESS, WARNING


def warn(text: str) -> None:
    _show(WARNING, text)


def note(text: str) -> None:
    _show(NOTE, text)


def _show(prefix: str, text: str) -> None:
    print("\n".join(prefix + line for line in text.splitlines()), file=sys.stderr, flush=True)


class Progress:
    """Says how a long step is going. Stock Ray prints every line, so they grow rarer with time."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._next_at = self._began
        self._shown = ""

    def show(self, text: str) -> None:
        now = time.monotonic()
        if now >= self._next_at and text != self._shown:
            self._shown = text
            self._next_at = now + min(max(1, (now - self._began) / 10), 30)
            _show(PROGRESS, text)
