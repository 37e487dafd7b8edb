"""Logs in the bucket: each attempt's is a few compressed ranges of its bytes. Every call blocks."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from rayfleet.errors import NotFound
from rayfleet.protocol import copies
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.recovery import packing
from rayfleet_actors.protocol.messages import AttemptKey

LOGS_MISSING = "logs_missing"  # in the copy's shelf, from a restore until all logs have been fetched
_FOLDER = f"{copies.PREFIX}/logs"
_NAME = re.compile(rf"{_FOLDER}/([^/]+)/(\d+)-(\d+)/(\d+)-(\d+)\.gz")
_MOST_BYTES = 8 * 2**20
_SMALL_BYTES = 2**20
_MOST_SMALL_PARTS = 16

Placings = Mapping[AttemptKey, float]  # when each attempt was placed

logger = logging.getLogger(__name__)


class LogPart(NamedTuple):
    key: AttemptKey
    placed_ms: int  # tells apart two attempts of one key, as an action's id may be used again
    start: int
    end: int

    @property
    def name(self) -> str:
        return f"{_FOLDER}/{self.key.action}/{self.key.number}-{self.placed_ms}/{self.start}-{self.end}.gz"

    def belongs(self, placings: Placings) -> bool:
        return self.key in placings and _milliseconds(placings[self.key]) == self.placed_ms


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


def listing(objects: Objects, action: str | None = None) -> Iterator[LogPart]:
    for listed in objects.listing(f"{_FOLDER}/{action}" if action else _FOLDER):
        if match := _NAME.fullmatch(listed.name):
            number, placed_ms, start, end = map(int, match.groups()[1:])
            yield LogPart(AttemptKey(match[1], number), placed_ms, start, end)


def by_attempt(parts: Iterable[LogPart], placings: Placings) -> dict[AttemptKey, list[LogPart]]:
    """Gather the parts of these attempts, each attempt's in order."""
    found = defaultdict(list)
    for part in sorted(part for part in parts if part.belongs(placings)):
        found[part.key].append(part)
    return found


def end_of(parts: Iterable[LogPart]) -> int:
    return max((part.end for part in parts), default=0)


def read(objects: Objects, part: LogPart) -> bytes:
    """Read a part. One that is gone or damaged counts as empty, and leaves a gap in the log."""
    try:
        return packing.decompress(objects.read(part.name))
    except (NotFound, packing.Undecodable) as error:
        logger.warning("Part of a log is lost, as %s cannot be read: %s", part.name, error)
        return b""


def extend(
    objects: Objects, logs: Logs, key: AttemptKey, placed_at: float, parts: list[LogPart]
) -> list[LogPart]:
    """Ship what the bucket lacks of a log, and return the parts that are no longer needed."""
    offset = end_of(parts)
    size = logs.size(key)
    if size <= offset:
        return []
    small = _small_tail(parts)
    merged = small if len(small) >= _MOST_SMALL_PARTS else []
    if merged:
        offset = merged[0].start
    written = []
    while offset < size:
        start, data = logs.read(key, offset, _MOST_BYTES)
        if not data:
            return []  # the log has just been dropped
        offset = start + len(data)
        written.append(LogPart(key, _milliseconds(placed_at), start, offset))
        objects.write(written[-1].name, packing.compress(data))
    first_kept, _ = logs.read(key, 0, 1)
    return [part for part in parts if part not in written and (part in merged or part.end <= first_kept)]


def _small_tail(parts: list[LogPart]) -> list[LogPart]:
    """Give the small parts at a log's end. A slow log of a week would otherwise have thousands."""
    count = 0
    for part in reversed(parts):
        if part.end - part.start >= _SMALL_BYTES:
            break
        count += 1
    return parts[len(parts) - count :]


def actions_that_differ(objects: Objects, logs: Logs, placings: Placings) -> list[str]:
    """List the actions whose logs are not the same here and in the bucket, in the order of `placings`."""
    ends: dict[AttemptKey, int] = defaultdict(int)
    dropped = []
    for part in listing(objects):
        if part.belongs(placings):
            ends[part.key] = max(ends[part.key], part.end)
        else:
            dropped.append(part.key.action)
    differing = [key.action for key in placings if logs.size(key) != ends.get(key, 0)]
    return list(dict.fromkeys([*differing, *dropped]))
