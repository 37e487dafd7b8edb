"""Finds the part of an action's logs that a reader asks for."""

import re
from collections.abc import Iterator

from rayfleet.errors import NotFound
from rayfleet.protocol.lines import redraws_as_lines
from rayfleet.protocol.views import ActionView
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.protocol.messages import CHUNK_BYTES, AttemptKey

_TAIL_STEP = 2**18
_LAST_WORDS_BYTES = 2**18
_LAST_WORDS_LINES = 20
_LONGEST_QUOTED = 500
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")


def first_attempt(logs: Logs, view: ActionView, attempt: int | None, tail: int | None) -> AttemptKey:
    """Choose the attempt with which a reader begins."""
    if attempt is None:
        attempt = 1 if tail is None else latest_logged(logs, AttemptKey(view["id"], view["attempt"]))
    elif attempt > view["attempt"]:
        raise NotFound(f"Action {view['id']} has no attempt {attempt}; its latest is {view['attempt']}.")
    return AttemptKey(view["id"], attempt)


def latest_logged(logs: Logs, latest: AttemptKey) -> int:
    """Choose the attempt to tail. While a retry waits, it is the one that failed."""
    return latest.number if latest.number == 1 or logs.size(latest) else latest.number - 1


def start_of_tail(logs: Logs, key: AttemptKey, lines: int) -> int:
    """Find the offset at which the log's last lines begin, reading back from its end."""
    end = logs.size(key)
    following = b""  # LF, if only carriage returns lie between the part at hand and one
    is_last_part = True
    while lines and end:
        start, data = logs.read(key, max(end - _TAIL_STEP, 0), min(end, _TAIL_STEP))
        data = data[: max(end - start, 0)]
        if not data:  # rotation has dropped what came before
            break
        marked = redraws_as_lines(_byte_before(logs, key, start) + data + following)[1 : len(data) + 1]
        if is_last_part:
            marked = marked.rstrip(b"\r")
            is_last_part = not marked
            marked = marked.removesuffix(b"\n")
        parts = marked.rsplit(b"\n", lines)
        if len(parts) > lines:
            return start + len(parts[0]) + 1
        lines -= len(parts) - 1
        following = b"\n" if (data + following).lstrip(b"\r").startswith(b"\n") else b""
        end = start
    return end


def _byte_before(logs: Logs, key: AttemptKey, offset: int) -> bytes:
    """Read the byte before an offset. What is kept of a log begins as if after a line's end."""
    start, data = logs.read(key, max(offset - 1, 0), 1)
    return data if data and start < offset else b"\n"


def last_words(logs: Logs, key: AttemptKey) -> list[str]:
    """Quote the end of a log as a terminal would be left with it: a few short lines of printable text."""
    _, data = logs.read(key, max(logs.size(key) - _LAST_WORDS_BYTES, 0), _LAST_WORDS_BYTES)
    text = _ESCAPE.sub("", data.decode(errors="replace")).rstrip()
    lines = text.rsplit("\n", _LAST_WORDS_LINES)[-_LAST_WORDS_LINES:] if text else []
    return [_quoted(line) for line in lines]


def _quoted(line: str) -> str:
    drawn = line.rstrip().rpartition("\r")[2]
    if len(drawn) > _LONGEST_QUOTED:
        drawn = f"{drawn[: _LONGEST_QUOTED // 2]} ... {drawn[-_LONGEST_QUOTED // 2 :]}"
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in drawn.expandtabs(4))


def whole_log(logs: Logs, view: ActionView, attempt: int | None, tail: int | None) -> Iterator[bytes]:
    """Yield a log that no longer grows: every attempt's in turn, or one's, or the last lines."""
    first = first_attempt(logs, view, attempt, tail)
    offset = 0 if tail is None else start_of_tail(logs, first, tail)
    for number in range(first.number, (attempt or view["attempt"]) + 1):
        yield from _rest_of(logs, AttemptKey(view["id"], number), offset)
        offset = 0


def _rest_of(logs: Logs, key: AttemptKey, offset: int) -> Iterator[bytes]:
    line_break = ""
    while True:
        start, data = logs.read(key, offset, CHUNK_BYTES)
        if not data:
            return
        if start > offset:
            yield f"{line_break}[rayfleet: {start - offset} bytes of this log were dropped]\n".encode()
        yield data
        line_break = "" if data.endswith(b"\n") else "\n"
        offset = start + len(data)
