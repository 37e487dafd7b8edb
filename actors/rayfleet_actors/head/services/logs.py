"""Reads the logs of a service's replicas side by side, in whole lines."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from rayfleet.errors import InvalidInput, NotFound
from rayfleet.protocol.lines import whole_lines
from rayfleet.protocol.service_views import ServiceLogView
from rayfleet.protocol.views import ENDED_STATES, ActionView
from rayfleet_actors.head.artifacts.log_reading import start_of_tail
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.protocol.messages import AttemptKey

_PAGE_BYTES = 2 * 2**20
_SMALLEST_SHARE = 4096
_CURSOR = re.compile(r"([0-9]{1,9}):([0-9]{1,18})")  # an attempt, and an offset in its log


def read_logs(
    scheduler: Scheduler, replicas: Sequence[str], cursors: Mapping[str, str], tail: int | None
) -> list[ServiceLogView]:
    share = max(_PAGE_BYTES // max(len(replicas), 1), _SMALLEST_SHARE)
    parts = []
    for id in replicas:
        with contextlib.suppress(NotFound):  # not submitted yet, or past its retention
            action = scheduler.action(id)
            key, offset = _position(scheduler.logs, action, cursors.get(id), tail, share)
            text, cursor = _read(scheduler.logs, action, key, offset, share)
            if cursor != cursors.get(id):
                parts.append(ServiceLogView(replica=id, text=text, cursor=cursor))
    forgotten = cursors.keys() - set(replicas)
    return parts + [ServiceLogView(replica=id, text="", cursor="") for id in forgotten]


def _position(
    logs: Logs, action: ActionView, cursor: str | None, tail: int | None, most: int
) -> tuple[AttemptKey, int]:
    """Find the attempt and the offset from which to read."""
    if cursor is not None:
        match = _CURSOR.fullmatch(cursor)
        if match is None:
            raise InvalidInput(f"{cursor[:40]!r} is not a cursor; give back one from an earlier answer.")
        return AttemptKey(action["id"], int(match[1])), int(match[2])
    if tail is None:
        return AttemptKey(action["id"], 1), 0
    key = AttemptKey(action["id"], action["attempt"])
    return key, max(start_of_tail(logs, key, tail), logs.size(key) - most)


def _read(logs: Logs, action: ActionView, key: AttemptKey, offset: int, most: int) -> tuple[str, str]:
    """Give the next text, and the cursor after it."""
    start, data = logs.read(key, offset, most)
    superseded = key.number < action["attempt"]
    if not data and superseded:
        return "", f"{key.number + 1}:0"
    has_ended = superseded or action["state"] in ENDED_STATES
    half_line_can_wait = not has_ended and start + len(data) >= logs.size(key)
    lines = whole_lines(data)
    if lines or half_line_can_wait:
        data = lines
    return data.decode(errors="replace"), f"{key.number}:{start + len(data)}"
