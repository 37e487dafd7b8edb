"""Makes the standard streams behave alike on every system."""

import io
import sys

_STANDARD_OUTPUTS = (-11, -12)  # what Windows calls STD_OUTPUT_HANDLE and STD_ERROR_HANDLE
_ACT_ON_ESCAPES = 0x0004  # ENABLE_VIRTUAL_TERMINAL_PROCESSING


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    if sys.stdout and sys.stderr and (sys.stdout.isatty() or sys.stderr.isatty()):
        _act_on_escapes()


def _act_on_escapes() -> None:
    """Have a Windows console show colours and move its cursor, as other terminals always do."""
    if sys.platform == "win32":
        import ctypes
        from ctypes import wintypes

        kernel = ctypes.WinDLL("kernel32")
        kernel.GetStdHandle.restype = wintypes.HANDLE
        for number in _STANDARD_OUTPUTS:
            handle = wintypes.HANDLE(kernel.GetStdHandle(number))
            mode = wintypes.DWORD()
            if kernel.GetConsoleMode(handle, ctypes.byref(mode)):
                kernel.SetConsoleMode(handle, mode.value | _ACT_ON_ESCAPES)
