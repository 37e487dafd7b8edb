"""Joins the local terminal to a far one: keys and sizes go there, and output comes back."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from rayfleet.client import local_terminal
from rayfleet.protocol.terminals import Size

LEAVING_KEYS = "Ctrl-] then d"
_PREFIX = b"\x1d"
_MOST_KEYS = 2**16  # in one request, as a terminal takes no more at once
_LOOK_SECONDS = 0.05  # for a new size, since Windows has no signal for that
_LAST_KEYS_SECONDS = 1.0
_REDRAW_SECONDS = 0.1  # so that a program takes the two changes of size for two
_SWITCH_OF_SCREENS = re.compile(rb"\x1b\[\?(?:[0-9]+;)*(?:47|1047|1049)(?:;[0-9]+)*([hl])")
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_LONGEST_ESCAPE = 64
_USUAL_SCREEN = b"\x1b[?1049l"
# Plain letters, a cursor, ordinary keys, and no reports of the mouse, of focus or of pasting.
_USUAL_MODES = (
    b"\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l"
)


class FarTerminal(Protocol):
    def receive(self, conversation: "Conversation") -> None:
        """Show all of its output, and return at its end."""

    def type(self, keys: bytes, conversation: "Conversation") -> None: ...

    def resize(self, size: Size, conversation: "Conversation") -> None: ...


class LeavingKeys:
    """Finds Ctrl-] then d in what is typed. Ctrl-] twice is one Ctrl-], and before any other key it stays."""

    def __init__(self) -> None:
        self._has_prefix = False
        self.were_typed = False

    def without(self, typed: bytes) -> bytes:
        """Give the keys that are for the far terminal."""
        keys = bytearray()
        for key in typed:
            had_prefix = self._has_prefix
            self._has_prefix = key in _PREFIX and not had_prefix
            if had_prefix and key in b"dD\x04":  # Ctrl may still be held
                self.were_typed = True
                break
            if had_prefix and key not in _PREFIX:
                keys += _PREFIX
            if not self._has_prefix:
                keys.append(key)
        return bytes(keys)


class Traces:
    """What output has left on a terminal, which a program that is cut off cannot undo."""

    def __init__(self) -> None:
        self._last = b""
        self._has_escapes = False
        self._is_on_other_screen = False

    def note(self, output: bytes) -> None:
        seen = self._last + output
        self._last = seen[-_LONGEST_ESCAPE:]
        self._has_escapes = self._has_escapes or b"\x1b[" in seen
        if switches := _SWITCH_OF_SCREENS.findall(seen):
            self._is_on_other_screen = switches[-1] == b"h"

    def undoing(self) -> bytes:
        screen = _USUAL_SCREEN if self._is_on_other_screen else b""  # elsewhere it would move the cursor
        is_within_a_line = _ESCAPES.sub(b"", self._last)[-1:] not in b"\r\n"
        return screen + (_USUAL_MODES if self._has_escapes else b"") + (b"\r\n" if is_within_a_line else b"")


class Conversation:
    """One thread sends and one receives, so that the user can leave even while the network hangs."""

    def __init__(self, far: FarTerminal) -> None:
        self._far = far
        self._outbox: deque[bytes | Size | float] = deque()  # keys, sizes and pauses, in order
        self._change = threading.Condition()
        self._is_sending = False
        self._showing = threading.Lock()
        self._traces = Traces()
        self._has_ended = False
        self._failure: BaseException | None = None
        self.is_over = threading.Event()

    def run(self) -> bool:
        """Go on until the far terminal ends, which gives True, or until the user leaves."""
        with local_terminal.raw():
            try:
                for work in (self._receive, self._send):
                    threading.Thread(target=self._guarded, args=(work,), daemon=True).start()
                self._listen()
            finally:
                self._close()
        if self._failure:
            raise self._failure
        return self._has_ended

    def show(self, output: bytes) -> None:
        with self._showing:
            if output and not self.is_over.is_set():
                self._traces.note(output)
                local_terminal.show(output)

    def remark(self, text: str) -> None:
        self.show(f"\r\n[rayfleet: {text}]\r\n".encode())

    def redraw(self) -> None:
        """Have a full-screen program draw itself anew, which only a change of size does."""
        size = local_terminal.size()
        other = size._replace(rows=size.rows - 1 or 2)
        self._post(other, _REDRAW_SECONDS, size)

    def _listen(self) -> None:
        leaving = LeavingKeys()
        size = None
        typed: bytes | None = b""
        while typed is not None and not (self._has_ended or self._failure):
            if (new_size := local_terminal.size()) != size:
                size = new_size
                self._post(size)
            if keys := leaving.without(typed):
                self._post(keys)
            if leaving.were_typed:
                with self._change:
                    self._change.wait_for(self._has_sent_all, _LAST_KEYS_SECONDS)
                return
            typed = local_terminal.read(_LOOK_SECONDS)

    def _has_sent_all(self) -> bool:
        return not (self._outbox or self._is_sending)

    def _post(self, *messages: bytes | Size | float) -> None:
        with self._change:
            self._outbox += messages
            self._change.notify_all()

    def _send(self) -> None:
        while (message := self._next_message()) is not None:
            if isinstance(message, bytes):
                self._far.type(message, self)
            elif isinstance(message, Size):
                self._far.resize(message, self)
            else:
                time.sleep(message)

    def _next_message(self) -> bytes | Size | float | None:
        """Wait for what is to be sent next. Keys that were typed during a request travel together."""
        with self._change:
            self._is_sending = False
            self._change.notify_all()
            self._change.wait_for(lambda: self._outbox or self.is_over.is_set())
            if self.is_over.is_set():
                return None
            self._is_sending = True
            message = self._outbox.popleft()
            while self._outbox and isinstance(message, bytes) and isinstance(more := self._outbox[0], bytes):
                if len(message) + len(more) > _MOST_KEYS:
                    break
                message += more
                self._outbox.popleft()
            return message

    def _receive(self) -> None:
        self._far.receive(self)
        self._has_ended = not self.is_over.is_set()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not self.is_over.is_set():
                self._failure = error

    def _close(self) -> None:
        with self._change:
            self.is_over.set()
            self._change.notify_all()
        with self._showing, suppress(OSError):  # its window was closed
            local_terminal.show(self._traces.undoing())
