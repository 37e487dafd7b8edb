"""Shows on stderr what a long wait is waiting for."""

import sys
import threading
import time
from typing import Self

from rayfleet.cli.output import clean, duration, say
from rayfleet.client.transfers import TransferProgress

_QUIET_SECONDS = 0.5  # a shorter wait shows nothing
_REMINDER_SECONDS = 30
_BAR_WIDTH = 20


class Progress:
    """Shows a wait: a spinner or a bar on a terminal, elsewhere a line for each change, with reminders."""

    def __init__(self, message: str = "") -> None:
        self._message = message
        self._transfer: TransferProgress | None = None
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
        self._transfer = None

    def transfer(self, progress: TransferProgress) -> None:
        """Show a transfer. Its figures are no change of their own, so a log gets them only as reminders."""
        self._transfer = progress
        self._message = f"{progress.doing} {progress.what}"

    def _line(self) -> str:
        return f"[{duration(time.monotonic() - self._began)}] {clean(self._transfer or self._message)}"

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
        from rich.progress_bar import ProgressBar
        from rich.spinner import Spinner
        from rich.table import Table
        from rich.text import Text

        spinner = Spinner("dots")
        with Live(spinner, console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
            while not self._done.is_set():
                spinner.update(text=Text(self._line()))
                row = Table.grid(padding=(0, 1))
                if transfer := self._transfer:
                    row.add_row(ProgressBar(transfer.total, transfer.done, width=_BAR_WIDTH), spinner.text)
                live.update(row if transfer else spinner)
                self._done.wait(0.1)
