"""The kernel's pseudo-terminals."""

import fcntl
import os
import struct
import termios

_IUTF8 = 0o40000  # so that a backspace erases a whole character; Python names it only from 3.13


def open_pty(columns: int, rows: int) -> tuple[int, int]:
    """Make a terminal. Returns our end of it, which never blocks, and the program's."""
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    modes = termios.tcgetattr(theirs)
    modes[0] |= _IUTF8
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    set_size(ours, columns, rows)
    return ours, theirs


def set_size(pty: int, columns: int, rows: int) -> None:
    """Resize a terminal. If that changes it, the kernel tells the program in the foreground."""
    fcntl.ioctl(pty, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
