"""Reads a pod's log on from where it was left.

The kubelet rotates a log and offers no offsets, only timestamps, and those of a container's two
streams interleave out of order. So a place in a log is its highest timestamp so far, with the number of
bytes since the first line that bore it.
"""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from rayfleet.errors import FleetError
from rayfleet.protocol.lines import last_lines, whole_lines
from rayfleet_actors.head.pools.kubernetes.api import POD, Api, Refused, Unreachable
from rayfleet_actors.head.pools.kubernetes.pods import CONTAINER
from rayfleet_actors.protocol.masking import Masker
from rayfleet_actors.protocol.messages import AttemptKey, LogChunk
from rayfleet_actors.waiting import happened

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
_LONGEST_STAMP = 36
_MOST_BUFFERED = 2**20
_SILENCE_SECONDS = 300  # then the connection is made anew, in case it has died unnoticed
_PAUSE_SECONDS = 2
_GIVE_UP_SECONDS = 30


class Cursor(NamedTuple):
    nanoseconds: int = 0
    length: int = 0


@lru_cache(64)
def _whole_seconds(time: bytes) -> int:
    return int(datetime.fromisoformat(time.decode()).timestamp())


def _nanoseconds(stamp: re.Match[bytes]) -> int:
    time, fraction, zone = stamp.groups(b"")
    return _whole_seconds(time + zone) * 10**9 + int(fraction.ljust(9, b"0"))


class Reading:
    """Takes the timestamps off one reply of the kubelet, and leaves out all up to the cursor."""

    def __init__(self, cursor: Cursor) -> None:
        self._highest, self._length = cursor
        self.missed = False  # the cursor's line has been rotated away
        self._seeking = cursor.nanoseconds > 0
        self._to_skip = 0
        self._start = b""  # of a line whose timestamp is not all here yet
        self._in_line = False
        self._wanted = False  # whether the present line is kept

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._highest, self._length)

    @property
    def query(self) -> dict[str, str]:
        query = {"container": CONTAINER, "timestamps": "true"}
        if self.cursor.nanoseconds:
            since = datetime.fromtimestamp(self.cursor.nanoseconds // 10**9 - 2, UTC)
            query["sinceTime"] = since.strftime("%Y-%m-%dT%H:%M:%SZ")
        return query

    def feed(self, data: bytes) -> bytes:
        """Take the next part of the reply, and give the text in it that is new."""
        data = self._start + data
        self._start = b""
        kept = []
        at = 0
        while at < len(data):
            newline = data.find(b"\n", at)
            ends_line = newline >= 0
            end = newline + 1 if ends_line else len(data)
            if not self._in_line:
                if stamp := _STAMP.match(data, at):
                    self._begin_line(_nanoseconds(stamp))
                    at = stamp.end()
                elif end - at < _LONGEST_STAMP and not ends_line:
                    self._start = data[at:]
                    break
                else:
                    self._wanted = False  # the kubelet's own complaints have no stamp
            if self._wanted:
                skipped = min(self._to_skip, end - at)
                self._to_skip -= skipped
                kept.append(data[at + skipped : end])
                self._length += end - at - skipped
            self._in_line = not ends_line
            at = end
        return b"".join(kept)

    def _begin_line(self, time: int) -> None:
        if self._seeking and time >= self._highest:
            self._seeking = False
            self.missed = time > self._highest
            self._to_skip = self._length
        if time > self._highest:
            self._highest = time
            self._length = 0
            self._to_skip = 0
        self._wanted = not self._seeking


class Place(NamedTuple):
    offset: int = 0
    cursor: Cursor = Cursor()


class Follower:
    """Keeps an attempt's log until the scheduler has stored it, and reads no faster than that."""

    def __init__(
        self,
        api: Api,
        key: AttemptKey,
        place: Place,
        on_head: int,
        wake: Callable[[], None],
        secrets: Sequence[str],
    ) -> None:
        self._api = api
        self._key = key
        self._on_head = on_head
        self._wake = wake
        self._masker = Masker(secrets) if secrets else None
        self._read = place
        self.stored = place
        self.notice: str | None = None
        self._sent: list[tuple[bytes, Place]] = []
        self._unsent: deque[tuple[bytes, Place]] = deque()
        self._exited = asyncio.Event()
        self._has_room = asyncio.Event()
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
        """Note that what was taken has been stored."""
        if self._sent:
            _, self.stored = self._sent[-1]
            self._sent = []
            self._has_room.set()

    def rewind(self) -> None:
        self._unsent.extendleft(reversed(self._sent))
        self._sent = []

    async def follow(self, pod: str) -> None:
        """Read the log until the pod has exited, and then once more to its end."""
        while not self._exited.is_set():
            with suppress(FleetError):
                await self._read_on(pod, follow=not self._api.is_crowded)
            await happened(self._exited, _PAUSE_SECONDS)
        retrying = AsyncRetrying(retry=retry_if_exception_type(Unreachable), wait=wait_fixed(_PAUSE_SECONDS))
        with suppress(Refused):
            await retrying(self._read_on, pod, follow=False)

    async def finish(self, following: asyncio.Task[None], pool_is_well: Callable[[], bool]) -> None:
        """Wait for the rest of the log. Give up only if all works but the pod's node."""
        self._exited.set()
        while True:
            before = self._read
            was_well = pool_is_well()
            await asyncio.wait([following], timeout=_GIVE_UP_SECONDS)
            if following.done():
                return
            stalled = self._read == before and self._has_room.is_set()
            if stalled and was_well and pool_is_well():
                self.notice = "the end of its log may be missing, as its node did not answer"
                following.cancel()
                return

    async def _read_on(self, pod: str, follow: bool) -> None:
        reading = Reading(self._read.cursor)
        query = reading.query | {"follow": str(follow).lower()}
        try:
            async with aclosing(self._api.stream(POD, f"{pod}/log", query, _SILENCE_SECONDS)) as stream:
                is_last = self._exited.is_set()
                async for data in _in_whole_lines(stream, is_last) if self._masker else stream:
                    if text := reading.feed(data):
                        self._append(self._masker.by_line(text) if self._masker else text, reading)
                    await self._until_there_is_room()
        except Refused as refusal:
            if refusal.status == 403:
                self.notice = f"its log cannot be read. {refusal}"
            raise

    def _append(self, text: bytes, reading: Reading) -> None:
        offset = self._read.offset
        if reading.missed:
            self.notice = "lines may be missing from its log, which its node rotated meanwhile"
            offset = max(offset, self._on_head)
        self._read = Place(offset + len(text), reading.cursor)
        self._unsent.append((text, self._read))
        self._wake()

    async def _until_there_is_room(self) -> None:
        while self._read.offset - self.stored.offset > _MOST_BUFFERED and (self._unsent or self._sent):
            self._has_room.clear()
            await self._has_room.wait()


async def _in_whole_lines(stream: AsyncIterator[bytes], is_last: bool = False) -> AsyncIterator[bytes]:
    """Cut a reply only between lines. An unfinished one is left to the next reply, if there is to be one."""
    rest = b""
    async for data in stream:
        rest += data
        whole = rest if len(rest) > _MOST_BUFFERED else whole_lines(rest)
        rest = rest[len(whole) :]
        yield whole
    if is_last:
        yield rest


async def read_lines(
    api: Api, pod: str, cursor: Cursor, tail: int | None, secrets: Sequence[str]
) -> tuple[bytes, Cursor]:
    """Read whole lines after the cursor, up to about a megabyte."""
    reading = Reading(cursor)
    text = b""
    query = reading.query | ({"tailLines": str(tail)} if tail is not None else {})
    async with aclosing(api.stream(POD, f"{pod}/log", query, _GIVE_UP_SECONDS)) as stream:
        async for data in _in_whole_lines(stream):
            text += reading.feed(data)
            if tail is not None:  # to the kubelet, all redraws of a progress bar are one line
                text = last_lines(text, tail)
            if len(text) > _MOST_BUFFERED:
                break
    return Masker(secrets).by_line(text), reading.cursor
