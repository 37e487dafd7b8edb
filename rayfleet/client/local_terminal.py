"""The terminal in which this program runs. All that differs between operating systems is here."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rayfleet.errors import InvalidInput
from rayfleet.protocol.terminals import DEFAULT_TERM, MOST_CELLS, Size, Terminal

_STDIN = 0
_STDOUT = 1
_STDERR = 2
_READ_BYTES = 2**14
# Every Linux describes these. The others, such as xterm-kitty, understand what is meant for an xterm.
_KNOWN_EVERYWHERE = {
    *("xterm", "screen", "screen-256color", "tmux", "tmux-256color"),
    *("linux", "vt100", "vt220", "dumb"),
}


def require_terminal(wanted: str, otherwise: str) -> None:
    if not is_there():
        raise InvalidInput(f"{wanted} needs a terminal, but standard input is not one. {otherwise}")


def describe() -> Terminal:
    term = os.environ.get("TERM", "")
    return Terminal(size(), term if term in _KNOWN_EVERYWHERE else DEFAULT_TERM)


def size() -> Size:
    for descriptor in (_STDOUT, _STDERR, _STDIN):
        with suppress(OSError, ValueError):
            columns, rows = os.get_terminal_size(descriptor)
            if columns and rows:
                return Size(min(columns, MOST_CELLS), min(rows, MOST_CELLS))
    return Size()


def show(output: bytes) -> None:
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()


if sys.platform == "win32":
    import codecs
    import ctypes
    from functools import cache

    _COOKED_INPUT = 0x0001 | 0x0002 | 0x0004  # ENABLE_PROCESSED_INPUT, _LINE_INPUT and _ECHO_INPUT
    _KEYS_AS_ESCAPES = 0x0200  # ENABLE_VIRTUAL_TERMINAL_INPUT
    # ENABLE_PROCESSED_OUTPUT, ENABLE_VIRTUAL_TERMINAL_PROCESSING and DISABLE_NEWLINE_AUTO_RETURN
    _OUTPUT_AS_A_TERMINAL = 0x0001 | 0x0004 | 0x0008
    _ACT_ON_ESCAPES = 0x0004  # the second of those
    _WAIT_TIMEOUT = 0x0102
    _KEY_EVENT = 1
    _STANDARD_HANDLES = {_STDIN: -10, _STDOUT: -11, _STDERR: -12}
    _utf16 = codecs.getincrementaldecoder("utf-16-le")("replace")  # a character may take two events

    class _InputRecord(ctypes.Structure):
        """An INPUT_RECORD, read as a KEY_EVENT_RECORD. No other kind of event is larger."""

        _fields_ = (
            ("kind", ctypes.c_uint16),
            ("is_down", ctypes.c_int32),
            ("repeats", ctypes.c_uint16),
            ("key_code", ctypes.c_uint16),
            ("scan_code", ctypes.c_uint16),
            ("unit", ctypes.c_uint16),  # of UTF-16
            ("modifiers", ctypes.c_uint32),
        )

    @cache
    def _kernel() -> "ctypes.WinDLL":
        kernel = ctypes.WinDLL("kernel32")
        kernel.GetStdHandle.restype = ctypes.c_void_p
        return kernel

    def _handle(descriptor: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(_kernel().GetStdHandle(_STANDARD_HANDLES[descriptor]))

    def _mode_of(descriptor: int) -> int | None:
        """Give a console's mode, or None for anything else."""
        mode = ctypes.c_uint32()
        return mode.value if _kernel().GetConsoleMode(_handle(descriptor), ctypes.byref(mode)) else None

    def is_there() -> bool:
        return _mode_of(_STDIN) is not None  # isatty is true of NUL too

    def act_on_escapes() -> None:
        """Have the console show colours and move its cursor, as other terminals always do."""
        for descriptor in (_STDOUT, _STDERR):
            if (mode := _mode_of(descriptor)) is not None:
                _kernel().SetConsoleMode(_handle(descriptor), mode | _ACT_ON_ESCAPES)

    @contextmanager
    def _changed_mode(descriptor: int, on: int, off: int = 0) -> Iterator[None]:
        before = _mode_of(descriptor)
        if before is not None and not _kernel().SetConsoleMode(_handle(descriptor), before & ~off | on):
            raise InvalidInput("This console cannot act as a terminal; use Windows Terminal.")
        try:
            yield
        finally:
            if before is not None:
                _kernel().SetConsoleMode(_handle(descriptor), before)

    @contextmanager
    def raw() -> Iterator[None]:
        """Have every key reach `read` as it is typed, even Ctrl-C, and restore the console afterwards."""
        with (
            _changed_mode(_STDIN, on=_KEYS_AS_ESCAPES, off=_COOKED_INPUT),
            _changed_mode(_STDOUT, on=_OUTPUT_AS_A_TERMINAL),
        ):
            yield

    def read(seconds: float) -> bytes | None:
        """Give the keys that are typed within this time, or None if the console is gone."""
        if _kernel().WaitForSingleObject(_handle(_STDIN), round(seconds * 1000)) == _WAIT_TIMEOUT:
            return b""
        # Events, and not characters: after an event that is no key, reading a character would block.
        records = (_InputRecord * 256)()
        count = ctypes.c_uint32()
        if not _kernel().ReadConsoleInputW(_handle(_STDIN), records, len(records), ctypes.byref(count)):
            return None
        keys = [each for each in records[: count.value] if each.kind == _KEY_EVENT and each.is_down]
        units = b"".join(each.unit.to_bytes(2, "little") * each.repeats for each in keys if each.unit)
        return _utf16.decode(units).encode()

else:
    import select
    import signal
    import termios
    import threading
    import tty

    def is_there() -> bool:
        return os.isatty(_STDIN)

    @contextmanager
    def raw() -> Iterator[None]:
        """Have every key reach `read` as it is typed, even Ctrl-C, and restore the terminal afterwards."""
        before = termios.tcgetattr(_STDIN)
        with _signals_as_exits():
            try:
                tty.setraw(_STDIN, termios.TCSADRAIN)  # which keeps what was typed ahead
                yield
            finally:
                with suppress(termios.error):  # its window was closed
                    termios.tcsetattr(_STDIN, termios.TCSANOW, before)

    @contextmanager
    def _signals_as_exits() -> Iterator[None]:
        """Let the signals that would end this program at once first unwind it."""

        def leave(number: int, frame: object) -> None:
            raise SystemExit(128 + number)

        may_handle = threading.current_thread() is threading.main_thread()
        deadly = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT) if may_handle else ()
        unhandled = [number for number in deadly if signal.getsignal(number) is signal.SIG_DFL]
        for number in unhandled:
            signal.signal(number, leave)
        try:
            yield
        finally:
            for number in unhandled:
                signal.signal(number, signal.SIG_DFL)

    def read(seconds: float) -> bytes | None:
        """Give the keys that are typed within this time, or None if the terminal is gone."""
        try:
            readable, _, _ = select.select([_STDIN], [], [], seconds)  # macOS cannot poll a terminal
            return (os.read(_STDIN, _READ_BYTES) or None) if readable else b""
        except BlockingIOError:
            return b""
        except OSError:
            return None
