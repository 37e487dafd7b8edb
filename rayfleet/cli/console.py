"""Makes the standard streams behave alike on every system."""

import io
import sys


def prepare_streams() -> None:
    streams = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)]
    for stream in streams:
        stream.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    if sys.platform == "win32" and any(stream.isatty() for stream in streams):
        from rayfleet.client.local_terminal import act_on_escapes

        act_on_escapes()
