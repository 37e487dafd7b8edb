"""What the head asks of an agent about terminals.

These are calls of their own, and not fields of a stream, so that an older agent refuses them by name.
"""

from dataclasses import dataclass
from typing import Protocol

from rayfleet.protocol.terminals import Size, Terminal

_Key = tuple[str, int]  # an AttemptKey


@dataclass(frozen=True)
class Shown:
    """Output of an attempt's own terminal, up to the present."""

    output: bytes
    offset: int  # in all that the terminal has shown; the next read goes on from here
    log_offset: int  # the same place in the log, which differs where a secret was masked
    skipped: int = 0  # bytes before `output` that are no longer kept


@dataclass(frozen=True)
class Closed:
    """The attempt's command has ended. What its terminal showed last is now only in the log."""

    log_size: int


class WithTerminals(Protocol):
    async def open_terminal(self, key: _Key, command: list[str], terminal: Terminal) -> str:
        """Open a stream to a command beside an attempt, on a terminal that lasts as long as the stream."""

    async def resize_stream(self, stream: str, size: Size) -> None: ...

    async def read_terminal(self, key: _Key, offset: int | None, wait: float) -> Shown | Closed | None:
        """Read the terminal of an attempt with `tty`. Gives None if nothing came in time.

        Without an offset, it gives what brings a fresh terminal up to date.
        """

    async def write_terminal(self, key: _Key, typist: str, offset: int, keys: bytes) -> int:
        """Type at that terminal. Returns the offset to go on from, as it may not have room for all.

        `offset` counts what this typist has typed before, so a repeated call types nothing twice.
        """

    async def resize_terminal(self, key: _Key, size: Size) -> None: ...
