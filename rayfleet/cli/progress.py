"""Shows on stderr what a long wait is waiting for."""

import sys
import threading
import time
from typing import Self

from rayfleet.cli.output import clean, duration, say

_QUIET_SECONDS = 0.5  # a shorter wait shows nothing
_REMINDER_SECONDS = 30


class Progress:
    """Shows a wait: as a spinner on a terminal, and elsewhere as a line for each change, with reminders."""

    def __init__(self, message: str = "") -> None:
        self._message = message
        self._began = time.monotonic()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def update(self, message: str) -> None:
        self._message = message

    def _line(self) -> str:
        return f"[{duration(time.monotonic() - self._began)}] {clean(self._message)}"

    def _show(self) -> None:
        if self._done.wait(_QUIET_SECONDS):
            return
        if sys.stderr.isatty():
            self._spin()
            return
        shown = ""
        remind_at = 0.0
        while not self._done.is_set():
            waited = time.monotonic() - self._began
            if self._message and (self._message != shown or waited > remind_at):
                shown = self._message
                remind_at = waited + max(_REMINDER_SECONDS, waited / 4)
                say(self._line())
            self._done.wait(min(max(1, waited / 20), 60))  # or a week's steps would each get a line

    def _spin(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("dots")
        with Live(spinner, console=Console(stderr=True), transient=True, redirect_stdout=False):
            while not self._done.is_set():
                spinner.update(text=Text(self._line()))
                self._done.wait(0.1)
