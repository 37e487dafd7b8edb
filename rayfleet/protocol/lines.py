"""What a line of a log is, for all who count or cut them.

It ends with LF or CRLF. A carriage return after some text ends it too, so each redraw of a progress bar is a
line. Further carriage returns move nothing, and belong to no line.
"""

import re
from collections.abc import Iterable, Iterator

_REDRAW = re.compile(rb"\r(?<=[^\r\n]\r)(?!\r*+\n)")
_TEXT_AND_END = re.compile(rb"([^\r\n]*)([\r\n]|\Z)")


def redraws_as_lines(data: bytes) -> bytes:
    """Put LF in the place of each carriage return that ends a line. No byte changes its position."""
    return _REDRAW.sub(b"\n", data)


def whole_lines(data: bytes) -> bytes:
    """Leave off the last line if it has not ended, or if its carriage return may be the half of a CRLF."""
    settled = data.rstrip(b"\r")
    return data[: max(settled.rfind(b"\n"), settled.rfind(b"\r")) + 1]


def last_lines(data: bytes, count: int) -> bytes:
    """Give the end of the data that has this many lines."""
    if not count:
        return b""
    parts = redraws_as_lines(data.rstrip(b"\r")).removesuffix(b"\n").rsplit(b"\n", count)
    return data[len(parts[0]) + 1 :] if len(parts) > count else data


def lines_of(chunks: Iterable[bytes]) -> Iterator[str]:
    """Cut a log into lines without their ends, wherever its chunks end. Each comes as soon as it is whole."""
    begun: list[bytes] = []
    has_returned = False  # a carriage return has ended the last line, and LF may still follow it
    for chunk in chunks:
        for text, end in _TEXT_AND_END.findall(chunk):
            if text:
                begun.append(text)
            if end and begun:
                yield b"".join(begun).decode(errors="replace")
                begun.clear()
                has_returned = end == b"\r"
            elif end == b"\n":
                if not has_returned:
                    yield ""
                has_returned = False
    if begun:
        yield b"".join(begun).decode(errors="replace")
