"""A pod's log, read on from where it was left.

The kubelet rotates a log and offers no offsets, only timestamps, and those of a container's two
streams interleave out of order. So a place in a log is its highest timestamp so far, with the number of
bytes since the first line that bore it.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from contextlib import aclosing
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from rayfleet.errors import FleetError
from rayfleet_actors.head.pools.kubernetes.api import POD, Api, Refused
from rayfleet_actors.head.pools.kubernetes.pods import CONTAINER
from rayfleet_actors.protocol.messages import AttemptKey, LogChunk
from rayfleet_actors.waiting import happened

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
_LONGEST_STAMP = 36
_MOST_HELD = 2**20
_SILENCE_SECONDS = 300  # then the connection is made anew, in case it has died unnoticed
_PAUSE_SECONDS = 2
_GIVE_UP_SECONDS = 30


class Cursor(NamedTuple):
    nanoseconds: int = 0
    length: int = 0


@lru_cache(64)
def _whole_seconds(time: bytes) -> int:
    return int(datetime.fromisoformat(time.decode()).timestamp())


class Reading:
    """One reply of the kubelet: takes its timestamps off, and leaves out all up to the cursor."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.missed = False  # the cursor's line has been rotated away
        self._seeking = cursor.nanoseconds > 0
        self._to_skip = 0
        self._start = b""  # of a line whose timestamp is not all here yet
        self._in_line = self._wanted = False

    @property
    def query(self) -> dict[str, str]:
        query = {"container": CONTAINER, "timestamps": "true"}
        if self.cursor.nanoseconds:
            since = datetime.fromtimestamp(self.cursor.nanoseconds // 10**9 - 2, UTC)
            query["sinceTime"] = since.strftime("%Y-%m-%dT%H:%M:%SZ")
        return query

    def feed(self, data: bytes) -> bytes:
        data, self._start = self._start + data, b""
        (highest, length), kept, at = self.cursor, [], 0
        while at < len(data):
            end = data.find(b"\n", at) + 1 or len(data)
            if not self._in_line:
                stamp = _STAMP.match(data, at)
                if stamp:
                    time = _whole_seconds(stamp[1] + stamp[3]) * 10**9 + int((stamp[2] or b"").ljust(9, b"0"))
                    if self._seeking and time >= highest:
                        self._seeking, self.missed = False, time > highest
                        self._to_skip = 0 if self.missed else length
                    if time > highest:
                        highest, length, self._to_skip = time, 0, 0
                    at = stamp.end()
                elif end - at < _LONGEST_STAMP and data[end - 1 : end] != b"\n":
                    self._start = data[at:]
                    break
                self._wanted = bool(stamp) and not self._seeking  # the kubelet's complaints have no stamp
            if self._wanted:
                skipped = min(self._to_skip, end - at)
                self._to_skip -= skipped
                kept.append(data[at + skipped : end])
                length += len(kept[-1])
            self._in_line, at = data[end - 1 : end] != b"\n", end
        self.cursor = Cursor(highest, length)
        return b"".join(kept)


class Place(NamedTuple):
    offset: int = 0
    cursor: Cursor = Cursor()


class Follower:
    """Holds an attempt's log until the scheduler has stored it, and reads no faster than that."""

    def __init__(
        self, api: Api, key: AttemptKey, place: Place, on_head: int, wake: Callable[[], None]
    ) -> None:
        self._api, self._key, self._on_head, self._wake = api, key, on_head, wake
        self.stored = self._read = place
        self.notice: str | None = None
        self._sent: list[tuple[bytes, Place]] = []
        self._unsent: deque[tuple[bytes, Place]] = deque()
        self._has_room, self._exited = asyncio.Event(), asyncio.Event()
        self._has_room.set()

    @property
    def all_sent(self) -> bool:
        return not self._unsent

    def take(self, most: int) -> list[LogChunk]:
        chunks = []
        while self._unsent and most > 0:
            data, after = self._unsent.popleft()
            self._sent.append((data, after))
            chunks.append(LogChunk(self._key, after.offset - len(data), data))
            most -= len(data)
        return chunks

    def confirm(self) -> None:
        """What was taken has been stored."""
        if self._sent:
            self.stored, self._sent = self._sent[-1][1], []
            self._has_room.set()

    def rewind(self) -> None:
        self._unsent.extendleft(reversed(self._sent))
        self._sent = []

    async def follow(self, pod: str) -> None:
        while True:
            last = self._exited.is_set()
            try:
                await self._read_on(pod, follow=not (last or self._api.is_crowded))
                if last:
                    return
            except FleetError as error:
                if isinstance(error, Refused) and error.status == 403:
                    self.notice = f"its log cannot be read. {error}"
                if isinstance(error, Refused) and last:
                    return
                if last:
                    await asyncio.sleep(_PAUSE_SECONDS)
            await happened(self._exited, _PAUSE_SECONDS)

    async def finish(self, following: asyncio.Task[None], pool_is_well: Callable[[], bool]) -> None:
        """Wait for the rest, unless the node alone fails to give it."""
        self._exited.set()
        while True:
            before, was_well = self._read, pool_is_well()
            await asyncio.wait([following], timeout=_GIVE_UP_SECONDS)
            if following.done():
                return
            if self._read == before and self._has_room.is_set() and was_well and pool_is_well():
                self.notice = "the end of its log may be missing, as its node did not answer"
                following.cancel()
                return

    async def _read_on(self, pod: str, follow: bool) -> None:
        reading = Reading(self._read.cursor)
        query = reading.query | {"follow": str(follow).lower()}
        async with aclosing(self._api.stream(POD, f"{pod}/log", query, _SILENCE_SECONDS)) as stream:
            async for data in stream:
                if text := reading.feed(data):
                    offset = self._read.offset
                    if reading.missed:
                        self.notice = "lines may be missing from its log, which its node rotated meanwhile"
                        offset = max(offset, self._on_head)
                    self._read = Place(offset + len(text), reading.cursor)
                    self._unsent.append((text, self._read))
                    self._wake()
                while self._read.offset - self.stored.offset > _MOST_HELD and (self._unsent or self._sent):
                    self._has_room.clear()
                    await self._has_room.wait()


async def read_lines(api: Api, pod: str, cursor: Cursor, tail: int | None) -> tuple[bytes, Cursor]:
    """Whole lines after the cursor, up to about a megabyte."""
    reading, rest, text = Reading(cursor), b"", b""
    query = reading.query | ({"tailLines": str(tail)} if tail is not None else {})
    async with aclosing(api.stream(POD, f"{pod}/log", query, _GIVE_UP_SECONDS)) as stream:
        async for data in stream:
            rest += data
            whole = len(rest) if len(rest) > _MOST_HELD else rest.rfind(b"\n") + 1
            text, rest = text + reading.feed(rest[:whole]), rest[whole:]
            if len(text) > _MOST_HELD:
                break
    return text, reading.cursor
