"""What clients, the head and the agents agree on about terminals."""

from dataclasses import dataclass
from typing import NamedTuple

from rayfleet.protocol.shell_script import BECOME_SHELL

MOST_CELLS = 10_000  # in a row, or in a column
DEFAULT_TERM = "xterm-256color"
SIZE_VARIABLES = ("COLUMNS", "LINES")  # in the `env` of an action with `tty`, they give its first size
USERS_SHELL = ["/bin/sh", "-c", BECOME_SHELL]


class Size(NamedTuple):
    columns: int = 80
    rows: int = 24


@dataclass(frozen=True)
class Terminal:
    """A terminal, as a command first finds it."""

    size: Size = Size()  # noqa: RUF009  It cannot be changed.
    term: str = DEFAULT_TERM  # the value of TERM
