"""Reads one member's log in whole lines, so that it can be mixed with the logs of the others."""

from rayfleet.protocol.lines import lines_of, whole_lines
from rayfleet_actors.head.artifacts.log_reading import latest_logged, start_of_tail
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.store.families import Member
from rayfleet_actors.protocol.messages import AttemptKey

_PIECE_BYTES = 2**15  # a line that is longer is cut into several

Position = tuple[int, int]  # an attempt, and an offset in its log


class MemberLog:
    def __init__(self, logs: Logs, member: Member, position: Position | None, tail: int | None) -> None:
        self._logs = logs
        self._member = member
        self.position = position or self._start(tail)
        self.has_more = True  # that could be read at once

    def _start(self, tail: int | None) -> Position:
        if tail is None:
            return 1, 0
        attempt = latest_logged(self._logs, AttemptKey(self._member.id, self._member.attempt))
        return attempt, start_of_tail(self._logs, AttemptKey(self._member.id, attempt), tail)

    def read(self, follow: bool) -> list[str]:
        """Read on. With `follow`, a line that may yet grow is left for later."""
        attempt, offset = self.position
        key = AttemptKey(self._member.id, attempt)
        start, data = self._logs.read(key, offset, _PIECE_BYTES)
        is_last_piece = start + len(data) >= self._logs.size(key) or not data
        has_successor = attempt < self._member.attempt
        if not is_last_piece:
            data = whole_lines(data) or data
        elif follow and not (has_successor or self._member.has_ended):
            data = whole_lines(data)
        self.has_more = has_successor or not is_last_piece
        self.position = (attempt + 1, 0) if is_last_piece and has_successor else (attempt, start + len(data))
        dropped = [f"[rayfleet: {start - offset} bytes of this log were dropped]"] if start > offset else []
        return [*dropped, *lines_of([data])]
