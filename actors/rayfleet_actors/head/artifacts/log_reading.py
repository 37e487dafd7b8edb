"""Finds the part of an action's logs that a reader asks for."""

from collections.abc import Iterator

from rayfleet.errors import NotFound
from rayfleet.protocol.views import ActionView
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.protocol.messages import CHUNK_BYTES, AttemptKey

_TAIL_STEP = 2**18


def first_attempt(logs: Logs, view: ActionView, attempt: int | None, tail: int | None) -> AttemptKey:
    """Choose the attempt with which a reader begins."""
    if attempt is None:
        attempt = 1 if tail is None else latest_logged(logs, view)
    elif attempt > view["attempt"]:
        raise NotFound(f"Action {view['id']} has no attempt {attempt}; its latest is {view['attempt']}.")
    return AttemptKey(view["id"], attempt)


def latest_logged(logs: Logs, view: ActionView) -> int:
    """Choose the attempt to tail. While a retry waits, it is the one that failed."""
    latest = view["attempt"]
    return latest if latest == 1 or logs.size(AttemptKey(view["id"], latest)) else latest - 1


def start_of_tail(logs: Logs, key: AttemptKey, lines: int) -> int:
    """Find the offset at which the log's last lines begin, reading back from its end."""
    end = size = logs.size(key)
    while lines and end:
        start, data = logs.read(key, max(end - _TAIL_STEP, 0), min(end, _TAIL_STEP))
        data = data[: max(end - start, 0)]
        if not data:  # rotation has dropped what came before
            break
        if end == size:
            data = data.removesuffix(b"\n")
        parts = data.rsplit(b"\n", lines)
        if len(parts) > lines:
            return start + len(parts[0]) + 1
        lines -= len(parts) - 1
        end = start
    return end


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
